"""Checks that the tensors of a loss fit together, before any work is done."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import CPU, backend_for, memory
from pydevsync._backends.cpu import CpuBackend
from pydevsync._backends.interface import MOST_TOKEN_CLASSES, LossOptions, compute_dtype_for
from pydevsync._collectives.operands import without_dim
from pydevsync._errors import DeviceMismatch, describe, dtype_name

_FLOATS = "float32, float64, bfloat16 or float16"


class LogitsInfo(NamedTuple):
    """What is known of some logits without computing them. ``class_dim`` is not negative."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    class_dim: int


class HeadNames(NamedTuple):
    """What errors call the operands of a linear layer."""

    features: str
    weight: str
    bias: str


def check_tensors(caller: str, operands: Mapping[str, object]) -> None:
    """Check that all operands are dense tensors, and that either all or none have values."""
    real_name = None
    meta_name = None
    for name, value in operands.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{caller}: {name} is {describe(value)}, but must be a tensor.")
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"{caller}: {name} is sparse or nested, but must be a dense tensor.")
        if value.is_meta:
            meta_name = name
        else:
            real_name = name
    if real_name is not None and meta_name is not None:
        raise DeviceMismatch(
            f"{caller}: {meta_name} is on the meta device, so it has no values, but "
            f"{real_name} is {describe(operands[real_name])}. Load or create "
            f"{meta_name} on a real device."
        )


def check_floating(caller: str, name: str, tensor: Tensor) -> None:
    """Check that a tensor has one of the floating dtypes that the kernels take."""
    if tensor.dtype not in memory.DTYPE_CODES:
        raise TypeError(f"{caller}: {name} is {describe(tensor)}, but must be {_FLOATS}.")


def resolve_dim(caller: str, name: str, dim: int, shape: Sequence[int]) -> int:
    """Check the argument ``name``, a dimension of the logits, and return it as non-negative."""
    if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
        raise ValueError(
            f"{caller}: {name} is {dim!r}, but logits of shape {tuple(shape)} have no such "
            "dimension."
        )
    return dim % len(shape)


def check_shards(caller: str, shards: Sequence[LogitsInfo], dim: int) -> None:
    """Check that the shards could be concatenated along ``dim``."""

    def describe_shard(shard: LogitsInfo) -> str:
        return f"{dtype_name(shard.dtype)} {shard.shape} on {shard.device}"

    first = shards[0]
    for index, shard in enumerate(shards):
        if (
            len(shard.shape) != len(first.shape)
            or without_dim(shard.shape, dim) != without_dim(first.shape, dim)
            or shard.dtype != first.dtype
        ):
            raise ValueError(
                f"{caller}: shards[{index}] is {describe_shard(shard)}, but shards[0] is "
                f"{describe_shard(first)}. All must have one dtype and one shape, apart from "
                f"dimension {dim}."
            )


def check_target(target: Tensor, logits: LogitsInfo, options: LossOptions) -> None:
    """Check that the target holds labels or probabilities for these logits."""
    caller = options.caller
    if target.is_floating_point() and target.shape == logits.shape:
        check_floating(caller, "target", target)
        if options.ignore_index >= 0:
            raise ValueError(
                f"{caller}: ignore_index is {options.ignore_index}, but the target holds "
                "probabilities, which cannot be ignored. Use reduction='none' and a mask."
            )
    else:
        _check_label_shape(caller, target, logits)
        _check_label_dtype(caller, target)
    _check_shift(logits, options)


def _check_label_shape(caller: str, labels: Tensor, logits: LogitsInfo) -> None:
    shape = logits.shape
    class_dim = logits.class_dim
    row_shape = shape[:class_dim] + shape[class_dim + 1 :]
    # As in torch, the label of a single row may also have one dimension.
    if labels.shape == row_shape or (len(shape) == 1 and labels.shape == (1,)):
        return
    if labels.shape == shape[:-1]:
        fix = "The classes seem to come last: pass class_dim=-1."
    elif labels.shape == shape:
        fix = "If the target holds probabilities, give it a floating dtype."
    else:
        fix = "Labels need one value for each row, and probabilities the shape of the logits."
    raise ValueError(
        f"{caller}: target is {describe(labels)}, but logits of shape {shape} with their "
        f"classes in dimension {class_dim} need labels of shape {row_shape}. {fix}"
    )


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
    caller: str, names: HeadNames, features: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    if features.dim() == 0 or weight.dim() < 2 or features.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"{caller}: {names.features} is {describe(features)} and {names.weight} is "
            f"{describe(weight)}, but they must be (..., features) and (classes, features). A "
            "sharded or offloaded weight must be gathered first."
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise ValueError(
            f"{caller}: {names.bias} is {describe(bias)}, but must have the shape "
            f"{tuple(weight.shape[:-1])}."
        )


def can_be_head_weight(tensor: Tensor) -> bool:
    """Return whether a tensor is dense and floating, and so not quantized or distributed."""
    is_dense = memory.is_dense(tensor) or _torch_private.stands_for_plain(tensor)
    return is_dense and tensor.is_floating_point()


def check_head(
    caller: str, names: HeadNames, features: Tensor, weight: Tensor, bias: Tensor | None
) -> LogitsInfo:
    """Check the operands of a linear layer, and describe the logits that it would give."""
    parameters = {names.weight: weight}
    if bias is not None:
        parameters[names.bias] = bias
    for name, tensor in parameters.items():
        if not can_be_head_weight(tensor):
            raise TypeError(
                f"{caller}: {name} is a {type(tensor).__name__} of {tensor.dtype}, but must be a "
                "plain floating tensor. For a quantized or distributed head, call the head itself "
                f"and pass its logits to {caller.removeprefix('linear_')}."
            )
    _check_head_shapes(caller, names, features, weight, bias)
    device = weight.device
    check_floating(caller, names.features, features)
    dtype = autocast_dtype(features.dtype, device)
    for name, tensor in parameters.items():
        check_floating(caller, name, tensor)
        if autocast_dtype(tensor.dtype, device) != dtype:
            raise TypeError(
                f"{caller}: {name} is {describe(tensor)}, but {names.features} is "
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
    takes_any_dtype = target.is_floating_point() or _is_autocast_enabled(logits.device)
    if not (takes_any_dtype or weight.dtype in (logits.dtype, compute_dtype_for(logits.dtype))):
        raise TypeError(
            f"{caller}: weight is {describe(weight)}, but the logits are "
            f"{dtype_name(logits.dtype)}. Pass weight.to({logits.dtype})."
        )


def check_labels(labels: Tensor, classes: int, options: LossOptions) -> None:
    """Raise IndexError for the first label that is out of range. They are int64, on the CPU."""
    ignore_index = options.ignore_index
    scored = labels[..., 1:] if options.shift else labels
    scored = scored.contiguous()
    backend = backend_for(CPU)
    if isinstance(backend, CpuBackend):
        # The kernel is the quick way to learn that all are good, for which it returns -1.
        first_bad_index = backend.first_bad_label(scored, classes, ignore_index)
        if first_bad_index < 0:
            return
    is_out_of_range = (scored < 0) | (scored >= classes)
    bad_positions = (is_out_of_range & (scored != ignore_index)).nonzero()
    if len(bad_positions) == 0:
        return
    position = bad_positions[0].tolist()
    if options.shift:
        position[-1] += 1
    label_name = f"target[{', '.join(map(str, position))}]" if position else "target"
    raise IndexError(
        f"{options.caller}: {label_name} is {int(labels[tuple(position)])}, which is out of "
        f"bounds. With {classes} classes a label must be from 0 to {classes - 1}, or ignore_index "
        f"({ignore_index})."
    )


def _is_autocast_enabled(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype that autocast, if it is on, gives an operand of a matrix product."""
    if _is_autocast_enabled(device) and dtype != torch.float64:
        return torch.get_autocast_dtype(device.type)
    return dtype


def loss_dtype(logits: LogitsInfo, target: Tensor, weight: Tensor | None) -> torch.dtype:
    """Return the dtype that torch's loss would have."""
    dtype = logits.dtype
    if target.is_floating_point():
        dtype = torch.promote_types(dtype, target.dtype)
        if weight is not None:
            dtype = torch.promote_types(dtype, weight.dtype)
    return compute_dtype_for(dtype) if _is_autocast_enabled(logits.device) else dtype
