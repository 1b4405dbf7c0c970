"""Modules and calls that nn.DataParallel gets wrong, in plain torch.

Each case returns (module, args, kwargs). That call on one device is the reference for the outputs,
the parameters' gradients and the buffers. Call the case again for a fresh copy, since deepcopy
keeps closures pointing at the first module.

A wrapper that splits dimension 0 over two to four devices must match the reference in all CASES,
where no other dimension or length equals the batch size. In MATCH_OR_REFUSE, shapes alone do not
say how to split or merge. A wrapper may then ask for a hint or raise, but must not quietly return
something else.
"""

import functools
import types
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

BATCH = 7  # uneven over 2, 3 and 4 devices


class FromFunction(nn.Module):
    """A module without weights, whose forward is the given function."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


class _Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 3)

    def forward(self, x):
        return self.fc(x).tanh()


def _with_one_input(cls, *, seed):
    torch.manual_seed(seed)
    return cls(), (torch.randn(BATCH, 5),), {}


# The replica is not a faithful copy.


def case_next_parameters():
    """forward asks its first parameter for a dtype and device: StopIteration in a replica."""

    class Net(_Net):
        def forward(self, x):
            first = next(self.parameters())
            return self.fc(x.to(first.device, first.dtype))

    return _with_one_input(Net, seed=1)


def case_plain_tensor_attributes():
    """Constants kept as bare attributes, one inside a dict, are not copied to each device."""

    class Net(_Net):
        def __init__(self):
            super().__init__()
            self.centre = torch.randn(5)
            self.tables = {"scale": torch.rand(3) + 1}

        def forward(self, x):
            return self.fc(x - self.centre) * self.tables["scale"]

    return _with_one_input(Net, seed=4)


def case_bound_method_attribute():
    """A method chosen in __init__ stays bound to the original module."""

    class Net(_Net):
        def __init__(self):
            super().__init__()
            self.kernel = self._smooth

        def _smooth(self, x):
            return self.fc(x).sigmoid()

        def forward(self, x):
            return self.kernel(x)

    return _with_one_input(Net, seed=6)


def case_lambda_closure():
    """A lambda made in __init__ closes over the original's layer."""

    class Net(_Net):
        def __init__(self):
            super().__init__()
            layer = self.fc
            self.block = lambda x: F.gelu(layer(x)) + self.fc.bias

        def forward(self, x):
            return self.block(x)

    return _with_one_input(Net, seed=7)


def case_patched_forward():
    """A hook library replaced forward with a partial, and a patch a child's with a method."""
    module, args, kwargs = _with_one_input(_Net, seed=8)
    module.fc.forward = types.MethodType(
        lambda self, x: 2 * F.linear(x, self.weight, self.bias), module.fc
    )
    module.inner_forward = module.forward
    module.forward = functools.partial(lambda owner, x: owner.inner_forward(x) + 1, module)
    return module, args, kwargs


# The inputs are split wrongly.


@dataclass(frozen=True)
class State:
    features: torch.Tensor
    blocked: torch.Tensor
    step: int


def case_dataclass_batch():
    """Tensors inside a frozen dataclass are neither split nor moved."""

    class Net(_Net):
        def forward(self, state):
            return self.fc(state.features).masked_fill(state.blocked, 0.0) * state.step

    torch.manual_seed(12)
    return Net(), (State(torch.randn(BATCH, 5), torch.rand(BATCH, 3) > 0.6, 2),), {}


def case_per_sample_strings():
    """One string per row is not split, so zip silently pairs later rows with the first strings."""

    class Net(_Net):
        def forward(self, x, captions):
            return torch.stack(
                [row * len(text) for row, text in zip(self.fc(x), captions, strict=False)]
            )

    torch.manual_seed(13)
    return Net(), (torch.randn(BATCH, 5),), {"captions": ["w" * (i + 1) for i in range(BATCH)]}


def case_shared_mask_argument():
    """A (time, time) attention mask has no batch dimension but is cut up all the same."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x, mask):
            return self.attention(x, x, x, attn_mask=mask, need_weights=False)[0]

    torch.manual_seed(14)
    return Net(), (torch.randn(BATCH, 12, 8),), {"mask": torch.ones(12, 12).triu(1).bool()}


def case_broadcast_row_argument():
    """A (1, n) argument makes one chunk, so the rest of the batch is silently dropped."""

    class Net(_Net):
        def forward(self, x, offset):
            return self.fc(x + offset)

    torch.manual_seed(15)
    return Net(), (torch.randn(BATCH, 5), torch.randn(1, 5)), {}


def case_short_last_batch():
    """Fewer rows than devices, plus a keyword flag: some replicas are called with no input."""

    class Net(_Net):
        def forward(self, x, *, negate=False):
            return -self.fc(x) if negate else self.fc(x)

    torch.manual_seed(17)
    return Net(), (torch.randn(1, 5),), {"negate": True}


# The outputs are merged wrongly.


def case_non_tensor_outputs():
    """A string, a number and a flag, equal on every replica, are returned beside the tensor."""

    class Net(_Net):
        def forward(self, x):
            return {"logits": self.fc(x), "head": "main", "classes": 3, "cached": False}

    return _with_one_input(Net, seed=19)


@dataclass
class Result:
    logits: torch.Tensor
    hidden: tuple
    extra: object = None


def case_dataclass_output():
    """forward returns a plain dataclass."""

    class Net(_Net):
        def forward(self, x):
            hidden = self.fc(x)
            return Result(hidden.softmax(-1), (hidden, hidden.tanh()))

    return _with_one_input(Net, seed=20)


class _Classifier(_Net):
    def __init__(self, reduction="mean"):
        super().__init__()
        self.reduction = reduction

    def forward(self, x, labels):
        logits = self.fc(x)
        loss = F.cross_entropy(logits.reshape(-1, 3), labels.reshape(-1), reduction=self.reduction)
        return {"loss": loss, "logits": logits}


def case_mean_loss_uneven_batch():
    """A mean loss comes back as a vector, and its plain average overweights the short chunk."""
    torch.manual_seed(21)
    return _Classifier(), (torch.randn(BATCH, 5),), {"labels": torch.randint(3, (BATCH,))}


def case_token_mean_loss():
    """Chunks hold different numbers of counted tokens, and one with none has a NaN loss."""
    torch.manual_seed(22)
    labels = torch.randint(3, (BATCH, 6))
    labels[1, 2:] = -100
    labels[4:] = -100
    return _Classifier(), (torch.randn(BATCH, 6, 5),), {"labels": labels}


CASES = [value for name, value in list(globals().items()) if name.startswith("case_")]


# Shapes do not tell. These come after CASES, so that it leaves them out.


def case_rnn_hidden_state():
    """The recurrent state has its batch on dim 1, on the way in and on the way out."""
    torch.manual_seed(24)
    rnn = nn.GRU(5, 3, num_layers=2, batch_first=True)
    return rnn, (torch.randn(BATCH, 6, 5), torch.randn(2, BATCH, 3)), {}


MATCH_OR_REFUSE = [case_rnn_hidden_state]
