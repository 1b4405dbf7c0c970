"""Code that mixes two devices, as people wrote it. Plain torch only.

case(a, b) returns a tensor or a flat tuple of tensors. case(cpu, cpu) is the reference value.
Every random number is drawn on the CPU, so the reference holds for any pair of devices.
Which device a result lands on is left open, except for tensors that are written in place and
gradients: those must stay where their owner put them.
With one CPU and one GPU, stock torch accepts a few cases (CPU indices, 0-dim CPU operands).
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def _leaf(device, *shape):
    return torch.randn(*shape).to(device).requires_grad_()


def case_lm_loss(a, b):
    """The head is on the last device while the labels, some of them ignored, are on the first."""
    torch.manual_seed(1)
    head = nn.Linear(8, 11).to(b)
    hidden = torch.randn(3, 5, 8).to(b)
    labels = torch.randint(11, (3, 5))
    labels[0, 2:] = -100
    loss = nn.CrossEntropyLoss()(head(hidden).reshape(-1, 11), labels.to(a).view(-1))
    loss.backward()
    return loss.detach(), head.weight.grad, head.bias.grad


def case_scalar_loss_terms(a, b):
    """0-dim tensors on two devices: a token count, an auxiliary loss and a running total."""
    torch.manual_seed(3)
    main, aux = _leaf(b, 7), _leaf(a, 3)
    count = torch.tensor(7).to(a)
    total = torch.tensor(1.5).to(a)
    loss = main.square().sum() / count + 0.1 * aux.square().mean()
    loss.backward()
    total += loss.detach()
    return total, main.grad, aux.grad


def case_rotary_bmm(a, b):
    """A rotary frequency table meets position ids from another device in a batched matmul."""
    torch.manual_seed(4)
    freq = (100.0 ** -torch.linspace(0, 1, 4)).to(a)
    positions = torch.randint(9, (2, 6)).to(b)
    angles = freq.view(1, 4, 1).expand(2, 4, 1) @ positions.unsqueeze(1).float()
    return angles.cos(), angles.sin()


def case_cat_and_stack(a, b):
    """Tensor lists, one of them passed by keyword, hold per-layer results from both devices."""
    torch.manual_seed(5)
    parts = [_leaf(device, 2, 3) for device in (a, b, a)]
    joined = torch.cat(parts, dim=1)
    piled = torch.stack(tensors=tuple(parts))
    (joined.square().sum() + piled.sin().sum()).backward()
    return joined.detach(), piled.detach(), *(part.grad for part in parts)


def case_index_last_token(a, b):
    """Index tensors inside a tuple, and a boolean mask, are not where the indexed tensor is."""
    torch.manual_seed(6)
    hidden = _leaf(b, 4, 5, 3)
    rows, last = torch.arange(4).to(b), torch.randint(5, (4,)).to(a)
    keep = (torch.rand(4, 5) > 0.5).to(a)
    pooled, kept = hidden[rows, last, :], hidden[keep]
    (pooled.sum() + kept.square().sum()).backward()
    return pooled.detach(), kept.detach(), hidden.grad


def case_setitem_image_tokens(a, b):
    """Masked assignment of image features must change the text embeddings themselves."""
    torch.manual_seed(8)
    text, image = _leaf(a, 2, 4, 3), _leaf(b, 3, 3)
    slots = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]]).bool().to(b)
    merged = text.clone()
    merged[slots] = image
    merged.square().sum().backward()
    return merged.detach(), text.grad, image.grad


def case_where_and_masked_fill(a, b):
    """Masks are built on the input device and applied on a later layer's device."""
    torch.manual_seed(11)
    scores = _leaf(b, 2, 4, 4)
    visible = torch.ones(4, 4).tril().bool().to(a)
    floor = torch.tensor(-30.0).to(a)
    first = torch.where(visible, scores, floor).softmax(-1)
    second = scores.masked_fill(~visible, 0.0)
    (first.square().sum() + second.sum()).backward()
    return first.detach(), second.detach(), scores.grad


def case_inplace_residual(a, b):
    """+=, mul_ and |= must write to the left operand, as seen through a second reference."""
    torch.manual_seed(13)
    x, branch = _leaf(a, 3, 4), _leaf(b, 3, 4)
    stream = x * 2
    alias = stream.view(-1)
    stream += branch
    stream.mul_(torch.rand(4).to(b))
    seen = torch.zeros(3, 4, dtype=torch.bool).to(a)
    seen_alias = seen[1]
    seen |= branch > 0
    alias.square().sum().backward()
    return alias.detach(), seen_alias, x.grad, branch.grad


def case_out_argument(a, b):
    """out= buffers (a view, a pair, and one that needs resizing) are away from the inputs."""
    torch.manual_seed(14)
    x, w = torch.randn(3, 16).to(b), torch.randn(16, 2).to(b)
    store = torch.zeros(2, 3, 2).to(a)
    torch.mm(x, w, out=store[1])
    best, best_at = torch.zeros(3).to(a), torch.zeros(3, dtype=torch.long).to(a)
    torch.max(x, 1, out=(best, best_at))
    grown = torch.empty(0).to(a)
    torch.add(x, 1.0, out=grown)
    return store, best, best_at, grown


def case_layer_norm(a, b):
    """A device map cut a block in two, so a norm's weights are not with its input."""
    torch.manual_seed(15)
    norm = nn.LayerNorm(6)
    nn.init.normal_(norm.weight)
    norm.to(b)
    x = _leaf(a, 4, 6)
    out = norm(x)
    out.sin().sum().backward()
    return out.detach(), x.grad, norm.weight.grad, norm.bias.grad


def case_batch_norm_running_stats(a, b):
    """An op with no trailing underscore updates buffers; moved copies would lose the update."""
    torch.manual_seed(16)
    norm = nn.BatchNorm1d(3).to(b)
    for _ in range(2):
        out = norm((torch.randn(64, 3) * 2 + 5).to(a))
    out.sin().sum().backward()
    return out.detach(), norm.running_mean, norm.running_var, norm.weight.grad


def case_sdpa_mask(a, b):
    """Fused attention is given an additive mask, by keyword, from another device."""
    torch.manual_seed(17)
    q, k, v = (_leaf(b, 2, 2, 8, 8) for _ in range(3))
    bias = torch.full((8, 8), -1e4).triu(1).to(a)
    out = F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
    out.square().sum().backward()
    return out.detach(), q.grad, k.grad, v.grad


def _checkpointed(a, b, reentrant):
    torch.manual_seed(20)
    first, second = nn.Linear(4, 4).to(a), nn.Linear(4, 4).to(b)
    x = _leaf(a, 3, 4)
    out = checkpoint(lambda h: h + second(first(h).tanh()), x, use_reentrant=reentrant)
    out.square().sum().backward()
    return out.detach(), x.grad, first.weight.grad, second.weight.grad


def case_checkpoint(a, b):
    """The mismatch is inside a checkpointed block, so it comes back during backward."""
    return _checkpointed(a, b, reentrant=False)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain, (grad * x).sum(0)


def case_custom_function(a, b):
    """A hand-written backward mixes devices, and each gradient must return to its own input."""
    torch.manual_seed(21)
    x, gain = _leaf(a, 5, 3), _leaf(b, 3)
    out = Gate.apply(x, gain)
    out.square().sum().backward()
    return out.detach(), x.grad, gain.grad


def case_manual_grad_clip(a, b):
    """Hand-written clipping over split parameters scales each gradient in place, then steps."""
    torch.manual_seed(22)
    params = [_leaf(a, 4, 3), _leaf(b, 5)]
    for p in params:
        p.square().sum().backward()
    norm = torch.stack([p.grad.norm() for p in params]).norm()
    for p in params:
        p.grad.mul_((1.0 / norm).clamp(max=1.0))
    torch.optim.SGD(params, lr=0.5).step()
    return norm, *(p.detach() for p in params), *(p.grad for p in params)


def case_foreach_ema(a, b):
    """An in-place list op averages weights in pairs, and no single device suits every pair."""
    torch.manual_seed(24)
    live = [torch.randn(3, 2).to(a), torch.randn(4).to(b), torch.randn(2).to(a)]
    shadow = [torch.zeros(3, 2).to(b), torch.zeros(4).to(a), torch.zeros(2).to(a)]
    for _ in range(2):
        torch._foreach_lerp_(shadow, live, 0.25)
    return tuple(shadow)


def case_packed_lstm(a, b):
    """The initial state is on the wrong device, and the batch sizes must stay on the CPU."""
    torch.manual_seed(28)
    rnn = nn.LSTM(3, 4, batch_first=True).to(b)
    x = torch.randn(3, 5, 3).to(b)
    state = (torch.randn(1, 3, 4).to(a), torch.randn(1, 3, 4).to(a))
    packed = nn.utils.rnn.pack_padded_sequence(x, torch.tensor([5, 3, 2]), batch_first=True)
    out, (h, _) = rnn(packed, state)
    h.sum().backward()
    return out.data.detach(), h.detach(), rnn.weight_hh_l0.grad


CASES = [value for name, value in list(globals().items()) if name.startswith("case_")]
