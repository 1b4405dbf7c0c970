"""Models on several devices for the tests of the pipeline, and ways to compare their results."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from accelerate import dispatch_model
from torch import nn
from torch.utils._pytree import tree_leaves

import pydevsync
from pydevsync.testing import timeline

VOCABULARY = 64
CPU = torch.device("cpu")
# A call that runs uncut would pass any comparison, so its warning fails the test.
PIPELINE_MARKS = [
    pytest.mark.distinct_devices(2),
    pytest.mark.filterwarnings("error:enable_pipeline"),
]


def tiny_qwen(layers=4, *, tied=False, width=32, **changes):
    torch.manual_seed(0)
    config = hf.Qwen2Config(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
        initializer_range=0.2,
        use_cache=False,
        **changes,
    )
    return hf.Qwen2ForCausalLM(config).train()


def dispatch_evenly(model, devices, *, rotary_stage=0):
    """Give each device an equal share of the layers. A tied head goes with the embedding."""
    device_names = list(map(str, devices))
    layers = model.config.num_hidden_layers
    device_map = {
        f"model.layers.{index}": device_names[index * len(device_names) // layers]
        for index in range(layers)
    }
    device_map |= {
        "model.embed_tokens": device_names[0],
        "model.rotary_emb": device_names[rotary_stage],
    }
    head_device = device_names[0 if model.config.tie_word_embeddings else -1]
    device_map |= {"model.norm": device_names[-1], "lm_head": head_device}
    # accelerate knows a tied weight by its address, which must not be freed and used again.
    _weights = model.state_dict()
    return dispatch_model(
        model, device_map, main_device=device_names[0], skip_keys="past_key_values"
    )


def token_batch(rows=8, length=8, *, device="cpu", padded=True, seed=1):
    """Return a batch of ids. If padded, its rows differ in length, and rows 2 and 3 lack labels."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    lengths = torch.randint(2, length + 1, (rows, 1), generator=generator)
    mask = torch.arange(length) < (lengths if padded else torch.full_like(lengths, length))
    labels = ids.masked_fill(~mask, -100)
    if padded:
        labels[2:4] = -100
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return pydevsync.migrate(batch, device)


def run_step(model, *args, **kwargs):
    """Return the output's tensors and every gradient of the first, on the CPU and in float64."""
    model.zero_grad()
    output = model(*args, **kwargs)
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    tensors[0].sum().backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return [tensor.detach().cpu().double() for tensor in (*tensors, *gradients)]


def assert_close(actual, expected, tolerance=2e-4):
    """Compare two results of ``run_step``, each tensor relative to its largest value."""
    assert len(actual) == len(expected)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        scale = expected_tensor.nan_to_num().abs().max().item() if expected_tensor.numel() else 0
        torch.testing.assert_close(
            actual_tensor,
            expected_tensor,
            rtol=tolerance,
            atol=tolerance * scale + 1e-7,
            equal_nan=True,
        )


@contextlib.contextmanager
def rows_seen_by(module):
    """Yield a list that gets the batch size of each call of a module, apart from a trial's."""
    sizes = []
    handle = module.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    try:
        yield sizes
    finally:
        handle.remove()


def busy_devices(work):
    """Return the mean count of busy devices in a second call of ``work``, if copies are free."""
    work()
    with timeline(peer_bandwidth=math.inf, host_bandwidth=math.inf) as recorded:
        work()
    return recorded.overlap


def mse_of_body(model, x, y):
    return F.mse_loss(model.body(x), y.to(model.last))


class ThreeStages(nn.Module):
    """Three layers on three devices. Its forward pass is ``forward_fn(model, x, y)``."""

    def __init__(self, devices, forward_fn=mse_of_body, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(6, 6).to(device) for device in devices[:3])
        self.middle = (middle or nn.Tanh()).to(devices[1])
        self.first, self.second, self.last = devices[:3]
        self.forward_fn = forward_fn

    @classmethod
    def on_cpu(cls, forward_fn=mse_of_body):
        """Return the same model on one device, as a reference."""
        return cls([CPU] * 3, forward_fn)

    def body(self, x):
        x = self.layers[0](x.to(self.first, self.layers[0].weight.dtype))
        x = self.middle(self.layers[1](x.to(self.second)))
        return self.layers[2](x.to(self.last))

    def forward(self, x, y=None, **options):
        return self.forward_fn(self, x, y, **options)


def random_batch(count=8, seed=0):
    """Return the arguments ``x`` and ``y`` of a ThreeStages."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 6, generator=generator), torch.randn(count, 6, generator=generator)


def random_input(count=8):
    x, _y = random_batch(count)
    return x


def assert_pipelined_and_right(devices, forward_fn, calls, **options):
    """Assert that each call gives the results of float64, and the first runs in micro-batches."""
    model = pydevsync.enable_pipeline(ThreeStages(devices, forward_fn), micro_batches=4, **options)
    reference = ThreeStages.on_cpu(forward_fn).double()
    for call in calls:
        exact = [value.double() if value.is_floating_point() else value for value in call]
        run_step(model, *call)  # so that the call which is compared follows any new check
        assert_close(run_step(model, *call), run_step(reference, *exact))
    with rows_seen_by(model.layers[0]) as sizes:
        model(*calls[0])
    assert sizes == [2] * 4
