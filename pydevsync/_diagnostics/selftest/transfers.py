"""Checks of what spans devices: migration, the collectives, and losses with distant operands."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync._backends import CPU
from pydevsync._backends.interface import OPS
from pydevsync._collectives import functions
from pydevsync._diagnostics.selftest.checks import Check
from pydevsync._diagnostics.selftest.values import (
    GRAD_OUTPUT,
    TRANSFER_SHAPES,
    compare,
    dtypes_on,
    exact,
    exact_reduction,
    near_one,
    near_zero,
)
from pydevsync._errors import dtype_name
from pydevsync._loss.cross_entropy import cross_entropy
from pydevsync._loss.linear import linear_cross_entropy
from pydevsync._loss.sharded import sharded_cross_entropy
from pydevsync._migration import migrate

# Takes the input, the weight of a head on another device, and the labels on the CPU.
_SplitLoss = Callable[[Tensor, Tensor, Tensor], Tensor]

_TOKENS = 300
_WIDTH = 8
_CLASSES = 1001
_FIRST_SHARD_CLASSES = 333


def _loss_of_logits(input: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    logits = F.linear(migrate(input, weight.device), weight)
    return cross_entropy(logits, labels.to(input.device))


def _loss_of_head(input: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return linear_cross_entropy(input, weight, labels.to(input.device))


def _loss_of_shards(input: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    first_shard = F.linear(input, migrate(weight[:_FIRST_SHARD_CLASSES], input.device))
    second_shard = F.linear(migrate(input, weight.device), weight[_FIRST_SHARD_CLASSES:])
    return sharded_cross_entropy([first_shard, second_shard], labels, dim=1)


_SPLIT_LOSSES: dict[str, _SplitLoss] = {
    "loss": _loss_of_logits,
    "head": _loss_of_head,
    "sharded loss": _loss_of_shards,
}


def _check_split_loss(
    split_loss: _SplitLoss,
    *,
    weight_device: torch.device,
    input_device: torch.device,
    dtype: torch.dtype,
) -> None:
    input = near_zero((_TOKENS, _WIDTH), dtype, input_device).requires_grad_()
    weight = near_zero((_CLASSES, _WIDTH), dtype, weight_device).requires_grad_()
    labels = torch.randint(_CLASSES, (_TOKENS,))
    loss = split_loss(input, weight, labels)
    exact_input = exact(input).requires_grad_()
    exact_weight = exact(weight).requires_grad_()
    expected = F.cross_entropy(F.linear(exact_input, exact_weight), labels)
    (loss * GRAD_OUTPUT).backward()
    (expected * GRAD_OUTPUT).backward()
    compare(loss, expected)
    compare(input.grad, exact_input.grad, cancels=True)
    compare(weight.grad, exact_weight.grad, cancels=True)


def _compare_all(results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for result, exact_result in zip(results, expected, strict=True):
        compare(result, exact_result)


def _check_migration(source: torch.device, target: torch.device, dtype: torch.dtype) -> None:
    tensors = [near_one(shape, dtype, source) for shape in (*TRANSFER_SHAPES, (3,), (1, 7))]
    expected = [exact(tensor) for tensor in tensors]
    for target_dtype in (None, torch.float32, torch.bfloat16):
        _compare_all(migrate(tensors, target, dtype=target_dtype), expected)


def _exact_cat(inputs: list[Tensor], dim: int) -> Tensor:
    return torch.cat([exact(tensor) for tensor in inputs], dim)


def _check_broadcast(inputs: list[Tensor]) -> None:
    devices = [tensor.device for tensor in inputs]
    _compare_all(functions.broadcast(inputs[0], devices), [exact(inputs[0])] * len(inputs))


def _check_scatter(inputs: list[Tensor]) -> None:
    devices = [tensor.device for tensor in inputs]
    _compare_all(functions.scatter(inputs[0], devices), exact(inputs[0]).tensor_split(len(inputs)))


def _check_gather(inputs: list[Tensor]) -> None:
    expected = _exact_cat(inputs, dim=1)
    gathered = functions.gather(inputs, dim=1)
    compare(gathered, expected)
    compare(functions.gather(inputs, dim=1, out=gathered.zero_()), expected)


def _check_all_gather(inputs: list[Tensor]) -> None:
    for dim in (1, 0):
        _compare_all(functions.all_gather(inputs, dim=dim), [_exact_cat(inputs, dim)] * len(inputs))


def _check_all_to_all(inputs: list[Tensor]) -> None:
    expected = _exact_cat(inputs, dim=1).tensor_split(len(inputs))
    _compare_all(functions.all_to_all(inputs, cat_dim=1), expected)


def _check_reductions(inputs: list[Tensor], op: str) -> None:
    count = len(inputs)
    expected = exact_reduction(inputs, op)
    compare(functions.reduce(inputs, op=op), expected)
    _compare_all(functions.all_reduce(inputs, op=op), [expected] * count)
    _compare_all(functions.reduce_scatter(inputs, op=op), expected.tensor_split(count))
    functions.all_reduce_(inputs, op=op)
    _compare_all(inputs, [expected] * count)


def _collective_checks() -> dict[str, Callable[[list[Tensor]], None]]:
    """Return by name the functions that check collectives, on one input for each device."""
    by_name: dict[str, Callable[[list[Tensor]], None]] = {
        "broadcast": _check_broadcast,
        "scatter": _check_scatter,
        "gather": _check_gather,
        "all_gather": _check_all_gather,
        "all_to_all": _check_all_to_all,
    }
    for op in OPS:
        name = f"reduce, all_reduce and reduce_scatter, {op}"
        by_name[name] = functools.partial(_check_reductions, op=op)
    return by_name


def _check_each_shape(
    check: Callable[[list[Tensor]], None], devices: Sequence[torch.device], dtype: torch.dtype
) -> None:
    for shape in TRANSFER_SHAPES:
        check([near_one(shape, dtype, device) for device in devices])


def checks(accelerators: Sequence[torch.device]) -> Iterator[Check]:
    """Yield the checks between these accelerators and the CPU."""
    devices = [CPU, *accelerators]
    # A collective needs several participants, so with few devices the last takes part twice.
    participants = accelerators if len(accelerators) > 1 else [*devices, devices[-1]]
    for dtype in dtypes_on(*devices):
        for index, device in enumerate(devices):
            previous = devices[index - 1]
            for name, split_loss in _SPLIT_LOSSES.items():
                run = functools.partial(
                    _check_split_loss,
                    split_loss,
                    weight_device=device,
                    input_device=previous,
                    dtype=dtype,
                )
                yield Check(f"{name}, {dtype_name(dtype)}, {device} with {previous}", run)
        for source, target in itertools.product(devices, repeat=2):
            run = functools.partial(_check_migration, source, target, dtype)
            yield Check(f"migrate, {dtype_name(dtype)}, {source} to {target}", run)
        for name, check in _collective_checks().items():
            run = functools.partial(_check_each_shape, check, participants, dtype)
            yield Check(f"{name}, {dtype_name(dtype)}", run)
