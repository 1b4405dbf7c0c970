"""The float64 references that results are compared with, and small helpers."""

import math

import pytest
import torch
import torch.nn.functional as F

from pydevsync._loss import chunks

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
# Relative error allowed: one rounding in 16 bits, a few dozen in float32 and float64.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 5e-3, torch.float16: 7e-4}
# The layouts in memory that ``strided`` can give.
STRIDES = ["dense", "reversed", "offset", "gaps", "slice"]

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


def exact(tensor):
    """Return a float64 leaf on the CPU with the same values."""
    return tensor.detach().cpu().double().requires_grad_()


def leaf(*shape, device="cpu", dtype=torch.float32, spread=3.0):
    """Return normal random values that require a gradient, with ``spread`` for their deviation."""
    return (torch.randn(shape) * spread).to(dtype).to(device).requires_grad_()


def activation(tensor):
    """Return a copy with the same strides and offset that is no leaf, so ``inplace`` may use it."""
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
    """Return what pydevsync.cross_entropy should give, from torch's loss on float64 CPU logits."""
    has_probabilities = target.is_floating_point()
    weight = None if weight is None else weight.cpu().double()
    z = logits.movedim(class_dim, -1) * logit_scale
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    *unshifted_shape, classes = z.shape
    if has_probabilities:
        target = target.cpu().movedim(class_dim, -1).double()
    else:
        target = target.cpu().long()
    if shift:
        z = z[..., :-1, :]
        target = target[..., 1:, :] if has_probabilities else target[..., 1:]

    row_shape = z.shape[:-1]
    z = z.reshape(math.prod(row_shape), classes)
    if has_probabilities:
        target = target.reshape(z.shape)
        # As in torch, probabilities of no classes count as ignored rows do.
        is_counted = torch.full((len(z),), classes > 0)
    else:
        target = target.flatten()
        is_counted = target != ignore_index
    losses = F.cross_entropy(
        z,
        target,
        weight,
        ignore_index=ignore_index,
        reduction="none",
        # torch would divide it by the number of classes.
        label_smoothing=label_smoothing if classes > 0 else 0.0,
    )
    if z_loss:
        losses = losses + (z_loss * z.logsumexp(-1).square()).where(is_counted, 0)

    if reduction == "none":
        losses = losses.view(row_shape)
        return F.pad(losses, (0, unshifted_shape[-1] - row_shape[-1])) if shift else losses
    if reduction == "sum":
        return losses.sum()
    if normalizer is not None:
        return losses.sum() / float(normalizer)
    if has_probabilities or weight is None:
        return losses.sum() / is_counted.sum()
    return losses.sum() / weight[target[is_counted]].sum()


def exact_confident_loss(logits, labels):
    """Return the summed loss and its gradient, also where float64 rounds a probability to 1."""
    logits = exact(logits).detach()
    is_label = F.one_hot(labels, logits.shape[1]).bool()
    ratios = (logits - logits[is_label].unsqueeze(1)).exp().masked_fill(is_label, 0)
    others = ratios.sum(1, keepdim=True)
    return others.log1p().sum(), torch.where(is_label, -others, ratios) / (1 + others)


def assert_near(actual, expected, *, slack=1.0, floor=0.0):
    """Assert that each value is right to its dtype's precision, or tiny beside the largest one.

    Args:
        slack: Multiplies the tolerances.
        floor: The largest value is taken to be at least this.
    """
    expected = expected.detach().double()
    finite = expected[expected.isfinite()]
    largest = finite.abs().max().item() if finite.numel() else 0.0
    compute_dtype = torch.float64 if actual.dtype == torch.float64 else torch.float32
    atol = slack * TOLERANCE[compute_dtype] * max(largest, floor) / 5
    if actual.dtype == torch.float16:
        atol += 6e-8  # its smallest subnormal
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected,
        rtol=slack * TOLERANCE[actual.dtype],
        atol=atol,
        equal_nan=True,
    )


def relative_error(actual, expected):
    """Return the norm of the error, over that of the expected float64 values."""
    return ((actual.detach().cpu().double() - expected).norm() / expected.norm()).item()


def backward_both(loss, expected):
    """Send one random gradient back through both, so that a kernel cannot get by on ones."""
    grad_output = (torch.rand(loss.shape) + 0.37).to(loss.dtype)
    loss.backward(grad_output.to(loss.device))
    expected.backward(grad_output.double())


def record_product_rows(monkeypatch):
    """Return a list that will get the tokens in each chunk that the fused head multiplies."""
    rows = []
    write_logits = chunks.write_logits

    def recording(logits, *operands):
        rows.append(len(logits))
        write_logits(logits, *operands)

    monkeypatch.setattr(chunks, "write_logits", recording)
    return rows


def strided(values, layout):
    """Return the same values with another layout in memory, which is one of ``STRIDES``."""
    if layout == "dense" or values.dim() == 0:
        return values
    if layout == "reversed":
        order = list(range(values.dim()))[::-1]
        return values.permute(order).contiguous().permute(order)
    if layout == "offset":
        return values.new_empty(values.numel() + 1)[1:].view(values.shape).copy_(values)
    wider = values.new_empty(*values.shape[:-1], 2 * values.shape[-1] + 1)
    view = wider[..., 1::2] if layout == "gaps" else wider[..., : values.shape[-1]]
    return view.copy_(values)


def assert_same(actual, expected):
    """Assert that two trees have the same bits, wherever they are."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False, equal_nan=True)


def random_options(rng, shape, class_dim):
    """Return a target and keywords for logits of ``shape``, alike on all ranks that seed alike."""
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
