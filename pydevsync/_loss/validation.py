"""Checks that the tensors of a loss fit together, before any work is done."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import CPU, backend_for, memory
from pydevsync._backends.cpu import CpuBackend
from pydevsync._backends.interface import MOST_TOKEN_CLASSES, LossOptions, compute_dtype_for
from pydevsync._collectives.operands import without
from pydevsync._errors import DeviceMismatch, describe, dtype_name

_FLOATS = "float32, float64, bfloat16 or float16"


class LogitsInfo(NamedTuple):
    """What is known of some logits without computing them."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    class_dim: int  # not negative


def check_tensors(caller: str, operands: Mapping[str, object]) -> None:
    """Check that all operands are dense tensors, and that either all or none have values."""
    with_values = without_values = None
    for name, value in operands.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{caller}: {name} is {describe(value)}, but must be a tensor.")
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"{caller}: {name} is sparse or nested, but must be a dense tensor.")
        if value.is_meta:
            without_values = name
        else:
            with_values = name
    if with_values is not None and without_values is not None:
        raise DeviceMismatch(
            f"{caller}: {without_values} is on the meta device, so it has no values, but "
            f"{with_values} is {describe(operands[with_values])}. Load or create "
            f"{without_values} on a real device."
        )


def check_floating(caller: str, name: str, tensor: Tensor) -> None:
    if tensor.dtype not in memory.DTYPE_CODES:
        raise TypeError(f"{caller}: {name} is {describe(tensor)}, but must be {_FLOATS}.")


def resolve_dim(caller: str, name: str, dim: int, shape: Sequence[int]) -> int:
    """Return a dimension of the logits as a number that is not negative."""
    if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
        raise ValueError(
            f"{caller}: {name} is {dim!r}, but logits of shape {tuple(shape)} have no such "
            "dimension."
        )
    return dim % len(shape)


def check_shards(caller: str, shards: Sequence[LogitsInfo], dim: int) -> None:
    """Check that the shards could be concatenated along ``dim``."""

    def shown(shard: LogitsInfo) -> str:
        return f"{dtype_name(shard.dtype)} {shard.shape} on {shard.device}"

    first = shards[0]
    for index, shard in enumerate(shards):
        if (
            len(shard.shape) != len(first.shape)
            or without(shard.shape, dim) != without(first.shape, dim)
            or shard.dtype != first.dtype
        ):
            raise ValueError(
                f"{caller}: shards[{index}] is {shown(shard)}, but shards[0] is {shown(first)}. "
                f"All must have one dtype and one shape, apart from dimension {dim}."
            )


def check_target(target: Tensor, logits: LogitsInfo, options: LossOptions) -> None:
    """Check that the target holds labels or probabilities for these logits."""
    caller, shape, class_dim = options.caller, logits.shape, logits.class_dim
    rows = shape[:class_dim] + shape[class_dim + 1 :]
    if target.is_floating_point() and target.shape == shape:
        check_floating(caller, "target", target)
        if options.ignore_index >= 0:
            raise ValueError(
                f"{caller}: ignore_index is {options.ignore_index}, but the target holds "
                "probabilities, which cannot be ignored. Use reduction='none' and a mask."
            )
    elif target.shape != rows and not (len(shape) == 1 and target.shape == (1,)):
        fix = "Labels need one value for each row, and probabilities the shape of the logits."
        if target.shape == shape[:-1]:
            fix = "The classes seem to come last: pass class_dim=-1."
        elif target.shape == shape:
            fix = "If the target holds probabilities, give it a floating dtype."
        raise ValueError(
            f"{caller}: target is {describe(target)}, but logits of shape {shape} with their "
            f"classes in dimension {class_dim} need labels of shape {rows}. {fix}"
        )
    else:
        _check_label_dtype(caller, target)
    _check_shift(logits, options)


def _check_label_dtype(caller: str, labels: Tensor) -> None:
    if labels.dtype not in (torch.int64, torch.uint8):
        raise TypeError(
            f"{caller}: target is {describe(labels)}, but labels must be int64. Pass target.long()."
        )


def _check_shift(logits: LogitsInfo, options: LossOptions) -> None:
    if options.shift and len(logits.shape) == 1:
        raise ValueError(
            f"{options.caller}: shift=True needs a sequence, but the logits are one row, "
            f"{logits.shape}."
        )


def check_token_labels(target: Tensor, logits: LogitsInfo, options: LossOptions) -> None:
    """Check that the logits have their classes last, and the target a label for each token."""
    caller = options.caller
    shape = logits.shape
    if logits.class_dim != len(shape) - 1:
        raise ValueError(
            f"{caller}: linear_weight gives each token logits of shape {shape[logits.class_dim :]}"
            ", but must be (classes, features)."
        )
    if not 0 < shape[-1] <= MOST_TOKEN_CLASSES:
        raise ValueError(
            f"{caller}: the logits have {shape[-1]} classes, but must have from 1 to "
            f"{MOST_TOKEN_CLASSES}."
        )
    if target.shape != shape[:-1]:
        raise ValueError(
            f"{caller}: target is {describe(target)}, but logits of shape {shape} need labels of "
            f"shape {shape[:-1]}. The classes come last."
        )
    _check_label_dtype(caller, target)
    _check_shift(logits, options)


def _check_head_shapes(
    caller: str, names: Sequence[str], features: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    features_name, weight_name, bias_name = names
    if not features.dim() or weight.dim() < 2 or features.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"{caller}: {features_name} is {describe(features)} and {weight_name} is "
            f"{describe(weight)}, but they must be (..., features) and (classes, features). A "
            "sharded or offloaded weight must be gathered first."
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise ValueError(
            f"{caller}: {bias_name} is {describe(bias)}, but must have the shape "
            f"{tuple(weight.shape[:-1])}."
        )


def can_be_head_weight(tensor: Tensor) -> bool:
    """Return whether a tensor is a plain floating one, and so not quantized or distributed."""
    is_whole = memory.is_dense(tensor) or _torch_private.stands_for_plain(tensor)
    return is_whole and tensor.is_floating_point()


def check_head(
    caller: str, names: Sequence[str], features: Tensor, weight: Tensor, bias: Tensor | None
) -> LogitsInfo:
    """Describe the logits of a linear layer. ``names`` are those of its three operands."""
    features_name, weight_name, bias_name = names
    parameters = {weight_name: weight}
    if bias is not None:
        parameters[bias_name] = bias
    for name, tensor in parameters.items():
        if not can_be_head_weight(tensor):
            raise TypeError(
                f"{caller}: {name} is a {type(tensor).__name__} of {tensor.dtype}, but must be a "
                "plain floating tensor. For a quantized or distributed head, call the head itself "
                f"and pass its logits to {caller.removeprefix('linear_')}."
            )
    _check_head_shapes(caller, names, features, weight, bias)
    device = weight.device
    check_floating(caller, features_name, features)
    dtype = autocast_dtype(features.dtype, device)
    for name, tensor in parameters.items():
        check_floating(caller, name, tensor)
        if autocast_dtype(tensor.dtype, device) != dtype:
            raise TypeError(
                f"{caller}: {name} is {describe(tensor)}, but {features_name} is "
                f"{describe(features)}. They must have one dtype, or be used under autocast."
            )
    shape = (*features.shape[:-1], *weight.shape[:-1])
    return LogitsInfo(shape, dtype, device, class_dim=features.dim() - 1)


def check_weight(caller: str, weight: Tensor, target: Tensor, logits: LogitsInfo) -> None:
    """Check the class weights. Float32 weights may also go with 16-bit logits."""
    check_floating(caller, "weight", weight)
    classes = logits.shape[logits.class_dim]
    if weight.shape != (classes,):
        raise ValueError(
            f"{caller}: weight is {describe(weight)}, but must have one value for each class, "
            f"({classes},)."
        )
    any_dtype_serves = target.is_floating_point() or under_autocast(logits.device)
    if not (any_dtype_serves or weight.dtype in (logits.dtype, compute_dtype_for(logits.dtype))):
        raise TypeError(
            f"{caller}: weight is {describe(weight)}, but the logits are "
            f"{dtype_name(logits.dtype)}. Pass weight.to({logits.dtype})."
        )


def check_labels(labels: Tensor, classes: int, options: LossOptions) -> None:
    """Raise IndexError for the first bad one of these int64 labels, which are on the CPU."""
    ignore_index = options.ignore_index
    used = (labels[..., 1:] if options.shift else labels).contiguous()
    backend = backend_for(CPU)
    if isinstance(backend, CpuBackend) and backend.first_bad_label(used, classes, ignore_index) < 0:
        return
    bad = (((used < 0) | (used >= classes)) & (used != ignore_index)).nonzero()
    if not len(bad):
        return
    position = bad[0].tolist()
    if options.shift:
        position[-1] += 1
    place = f"target[{', '.join(map(str, position))}]" if position else "target"
    raise IndexError(
        f"{options.caller}: {place} is {int(labels[tuple(position)])}, which is out of bounds. "
        f"With {classes} classes a label must be from 0 to {classes - 1}, or ignore_index "
        f"({ignore_index})."
    )


def under_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype that an operand of a matrix product is given."""
    if under_autocast(device) and dtype != torch.float64:
        return torch.get_autocast_dtype(device.type)
    return dtype


def loss_dtype(logits: LogitsInfo, target: Tensor, weight: Tensor | None) -> torch.dtype:
    """Return the dtype that torch's loss would have."""
    dtype = logits.dtype
    if target.is_floating_point():
        dtype = torch.promote_types(dtype, target.dtype)
        if weight is not None:
            dtype = torch.promote_types(dtype, weight.dtype)
    return compute_dtype_for(dtype) if under_autocast(logits.device) else dtype
