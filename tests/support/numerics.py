"""The float64 references that results are compared with, and small helpers."""

import pytest
import torch
import torch.nn.functional as F

from pydevsync._loss import chunks

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
# Relative error allowed: one rounding in 16 bits, a few dozen in the wide types.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 5e-3, torch.float16: 7e-4}

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


def exact(tensor):
    """A float64 leaf on the CPU with the same values."""
    return tensor.detach().cpu().double().requires_grad_()


def leaf(*shape, device="cpu", dtype=torch.float32, spread=3.0):
    return (torch.randn(shape) * spread).to(dtype).to(device).requires_grad_()


def activation(tensor):
    """A copy that is no leaf, so ``inplace`` may overwrite it. It keeps the strides and offset."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    storage = tensor.new_empty(size).untyped_storage()
    copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.copy_(tensor)


def exact_loss(
    logits,
    target,
    weight=None,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    class_dim=1,
    shift=False,
    logit_scale=1.0,
    softcap=None,
    z_loss=0.0,
    normalizer=None,
):
    """What pydevsync.cross_entropy should give, from torch's loss on float64 CPU logits."""
    target, soft = target.cpu(), target.is_floating_point()
    weight = None if weight is None else weight.cpu().double()
    z = logits.movedim(class_dim, -1) * logit_scale
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    target = target.movedim(class_dim, -1).double() if soft else target.long()
    if shift:
        z, target = z[..., :-1, :], target[..., 1:, :] if soft else target[..., 1:]
    shape, z = z.shape[:-1], z.reshape(-1, z.shape[-1])
    target = target.reshape(z.shape if soft else -1)
    rows = F.cross_entropy(
        z, target, weight, None, ignore_index, None, "none", label_smoothing=label_smoothing
    )
    counted = torch.ones(len(z), dtype=torch.bool) if soft else target != ignore_index
    if z_loss:
        rows = rows + (z_loss * z.logsumexp(-1).square()).where(counted, 0)
    if reduction == "none":
        return F.pad(rows.view(shape), (0, 1)) if shift else rows.view(shape)
    if reduction == "sum":
        return rows.sum()
    if normalizer is not None:
        return rows.sum() / float(normalizer)
    return rows.sum() / (counted.sum() if soft or weight is None else weight[target[counted]].sum())


def exact_confident_loss(logits, labels):
    """The summed loss and its gradient, where even float64 would round a probability to 1."""
    logits = exact(logits).detach()
    is_label = F.one_hot(labels, logits.shape[1]).bool()
    ratios = (logits - logits[is_label].unsqueeze(1)).exp().masked_fill(is_label, 0)
    others = ratios.sum(1, keepdim=True)
    return others.log1p().sum(), torch.where(is_label, -others, ratios) / (1 + others)


def assert_near(actual, expected, *, slack=1.0, floor=0.0):
    """Each value is right to its dtype's precision, or is tiny beside the largest one."""
    expected = expected.detach().double()
    finite = expected[expected.isfinite()]
    scale = max(finite.abs().max().item() if finite.numel() else 0.0, floor)
    wide = torch.float64 if actual.dtype == torch.float64 else torch.float32
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected,
        rtol=slack * TOLERANCE[actual.dtype],
        atol=slack * TOLERANCE[wide] * scale / 5 + (6e-8 if actual.dtype == torch.float16 else 0),
        equal_nan=True,
    )


def backward_both(loss, expected):
    """With one random upstream gradient, so that a kernel cannot get by on ones."""
    upstream = (torch.rand(loss.shape) + 0.37).to(loss.dtype)
    loss.backward(upstream.to(loss.device))
    expected.backward(upstream.double())


def record_product_rows(monkeypatch):
    """A list that gets the number of tokens in each chunk that the fused head multiplies."""
    rows = []
    write_logits = chunks.write_logits

    def recording(logits, *operands):
        rows.append(len(logits))
        write_logits(logits, *operands)

    monkeypatch.setattr(chunks, "write_logits", recording)
    return rows


def strided(values, how):
    """The same values, laid out in memory in another way."""
    if how == "dense" or values.dim() == 0:
        return values
    if how == "reversed":
        order = list(range(values.dim()))[::-1]
        return values.permute(order).contiguous().permute(order)
    if how == "offset":
        return values.new_empty(values.numel() + 1)[1:].view(values.shape).copy_(values)
    wider = values.new_empty(*values.shape[:-1], 2 * values.shape[-1] + 1)
    return (wider[..., 1::2] if how == "gaps" else wider[..., : values.shape[-1]]).copy_(values)


STRIDES = ["dense", "reversed", "offset", "gaps", "slice"]


def assert_same(actual, expected):
    """Two trees have the same bits, wherever they are."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False, equal_nan=True)


def random_options(rng, shape, class_dim):
    """A target and keywords for logits of ``shape``."""
    classes = shape[class_dim]
    if rng.random() < 0.3:
        target = torch.rand(shape)
    else:
        target = torch.randint(classes, torch.empty(shape).select(class_dim, 0).shape)
        target[torch.rand(target.shape) < 0.3] = -100
        target.view(-1)[-1] = classes - 1
    choices = {
        "weight": torch.rand(classes) + 0.1,
        "label_smoothing": 0.1,
        "shift": True,
        "logit_scale": 0.7,
        "softcap": 4.0,
        "z_loss": 0.01,
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.4}
    return target, options | rng.choice(
        [{}, {"normalizer": 7}, {"reduction": "sum"}, {"reduction": "none"}]
    )
