"""Checks that the tensors of a loss fit together, and brings the small ones to the logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import wide_dtype
from pydevsync._errors import DeviceMismatch, describe, dtype_name
from pydevsync._loss import ops
from pydevsync._loss.labels import check_labels, shift_labels
from pydevsync._loss.options import Options
from pydevsync._transport.links import move

_FLOATS = "float32, float64, bfloat16 or float16"


def check_tensors(who: str, operands: dict[str, object]) -> None:
    """All are dense tensors, and either all or none have values."""
    with_values = without_values = None
    for name, value in operands.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{who}: {name} is {describe(value)}, but must be a tensor.")
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"{who}: {name} is sparse or nested, but must be a dense tensor.")
        if value.is_meta:
            without_values = name
        else:
            with_values = name
    if with_values is not None and without_values is not None:
        raise DeviceMismatch(
            f"{who}: {without_values} is on the meta device, so it has no values, but "
            f"{with_values} is {describe(operands[with_values])}. Load or create "
            f"{without_values} on a real device."
        )


def extra_tensors(weight: Tensor | None, options: Options) -> dict[str, object]:
    """The optional operands that are present, for ``check_tensors``."""
    present: dict[str, object] = {} if weight is None else {"weight": weight}
    if isinstance(options.normalizer, Tensor):
        present["normalizer"] = options.normalizer
    return present


def check_floating(who: str, name: str, tensor: Tensor) -> None:
    if tensor.dtype not in memory.DTYPE_CODES:
        raise TypeError(f"{who}: {name} is {describe(tensor)}, but must be {_FLOATS}.")


def resolve_dim(who: str, name: str, dim: int, shape: Sequence[int]) -> int:
    if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
        raise ValueError(
            f"{who}: {name} is {dim!r}, but logits of shape {tuple(shape)} have no such dimension."
        )
    return dim % len(shape)


def resolve_class_dim(who: str, class_dim: int, shape: Sequence[int]) -> int:
    """As in torch, the default also serves a single row of logits."""
    return resolve_dim(
        who, "class_dim", 0 if len(shape) == 1 and class_dim == 1 else class_dim, shape
    )


def check_target(target: Tensor, shape: Sequence[int], class_dim: int, options: Options) -> None:
    """The target holds labels or probabilities for logits of ``shape``."""
    who, shape = options.who, tuple(shape)
    rows = shape[:class_dim] + shape[class_dim + 1 :]
    if target.is_floating_point() and target.shape == shape:
        check_floating(who, "target", target)
        if options.ignore_index >= 0:
            raise ValueError(
                f"{who}: ignore_index is {options.ignore_index}, but the target holds "
                "probabilities, which cannot be ignored. Use reduction='none' and a mask."
            )
    elif target.shape != rows and not (len(shape) == 1 and target.shape == (1,)):
        fix = "Labels need one value for each row, and probabilities the shape of the logits."
        if target.shape == shape[:-1]:
            fix = "The classes seem to come last: pass class_dim=-1."
        elif target.shape == shape:
            fix = "If the target holds probabilities, give it a floating dtype."
        raise ValueError(
            f"{who}: target is {describe(target)}, but logits of shape {shape} with their classes "
            f"in dimension {class_dim} need labels of shape {rows}. {fix}"
        )
    elif target.dtype not in (torch.int64, torch.uint8):
        raise TypeError(
            f"{who}: target is {describe(target)}, but labels must be int64. Pass target.long()."
        )
    if options.shift and not rows:
        raise ValueError(
            f"{who}: shift=True needs a sequence, but the logits are one row, {shape}."
        )


def check_weight(who: str, weight: Tensor | None, classes: int, dtype: torch.dtype) -> None:
    """``dtype`` is that of the logits. Float32 weights may also go with 16-bit logits."""
    if weight is None:
        return
    if weight.shape != (classes,):
        raise ValueError(
            f"{who}: weight is {describe(weight)}, but must have one value for each class, "
            f"({classes},)."
        )
    if weight.dtype not in (dtype, wide_dtype(dtype)):
        raise TypeError(
            f"{who}: weight is {describe(weight)}, but the logits are {dtype_name(dtype)}. "
            f"Pass weight.to({dtype})."
        )


def under_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What an operand of a matrix product becomes."""
    lowered = under_autocast(device) and dtype != torch.float64
    return torch.get_autocast_dtype(device.type) if lowered else dtype


def check_dtypes(
    dtype: torch.dtype,
    device: torch.device,
    target: Tensor,
    weight: Tensor | None,
    classes: int,
    who: str,
) -> torch.dtype:
    """Check the class weights, and return the dtype of torch's loss for logits of ``dtype``."""
    if target.is_floating_point():
        dtype = torch.promote_types(dtype, target.dtype)
    autocast = under_autocast(device)
    if weight is not None:
        check_floating(who, "weight", weight)
        if target.is_floating_point():
            dtype = torch.promote_types(dtype, weight.dtype)
        mixes = autocast or target.is_floating_point()
        check_weight(who, weight, classes, weight.dtype if mixes else dtype)
    return wide_dtype(dtype) if autocast else dtype


def _prepare_labels(labels: Tensor, classes: int, options: Options) -> Tensor:
    """Contiguous int64 labels, shifted if asked, still on their device.

    Labels on the CPU are checked, wherever the logits are. Checking others would make the host
    wait, so the kernels give NaN for them.
    """
    labels = labels.long().contiguous()
    check = classes, int(options.ignore_index), options.shift, options.who
    if labels.is_cpu and torch.compiler.is_compiling():
        if not _torch_private.is_transforming():
            labels = ops.checked_labels(labels, *check)
    elif labels.is_cpu and memory.is_plain(labels):
        _torch_private.outside_transforms(check_labels, labels, *check)
    return shift_labels(labels, int(options.ignore_index)) if options.shift else labels


def prepare_target(
    target: Tensor, class_dim: int, classes: int, device: torch.device, options: Options
) -> Tensor:
    """Labels, or probabilities with their classes last, for logits on ``device``.

    Shifted probabilities lack a position, so the caller must drop the last one of the logits.
    """
    if target.is_floating_point():
        target = target.movedim(class_dim, -1)
        return target[..., 1:, :] if options.shift else target
    # Labels that must come to the CPU anyway are checked there.
    return _prepare_labels(
        move(target, device) if device.type == "cpu" else target, classes, options
    )


def prepare_weight(
    weight: Tensor | None, device: torch.device, dtype: torch.dtype
) -> Tensor | None:
    return None if weight is None else move(weight, device).to(wide_dtype(dtype)).contiguous()


def classes_last(logits: Tensor, class_dim: int, dtype: torch.dtype) -> Tensor:
    """``dtype`` is that of the loss, which a float64 target can widen."""
    logits = logits if class_dim == logits.dim() - 1 else logits.movedim(class_dim, -1)
    return logits.double() if dtype == torch.float64 else logits


def with_last_position(losses: Tensor, shape: Sequence[int]) -> Tensor:
    """Put back, as 0, the position that shifted probabilities lack."""
    missing = shape[-1] - losses.shape[-1] if shape else 0
    return torch.nn.functional.pad(losses, (0, missing)) if missing else losses


def needs_formula(*tensors: Tensor | None) -> bool:
    """Whether these operands can follow ordinary torch operations only."""
    if _torch_private.is_transforming():
        return True
    for tensor in tensors:
        if (
            tensor is not None
            and not memory.is_plain(tensor)
            and not _torch_private.is_fake(tensor)
        ):
            return True
    return False
