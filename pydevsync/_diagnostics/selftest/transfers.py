"""Checks of what spans devices: migration, the collectives, and losses with distant operands."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync._backends.interface import OPS
from pydevsync._collectives import functions
from pydevsync._diagnostics.selftest.bulk import EXACT_OPS
from pydevsync._diagnostics.selftest.checks import Check
from pydevsync._diagnostics.selftest.losses import GRAD_OUTPUT
from pydevsync._diagnostics.selftest.values import compare, dtypes_on, exact, near_one
from pydevsync._errors import dtype_name
from pydevsync._loss.cross_entropy import cross_entropy
from pydevsync._loss.linear import linear_cross_entropy
from pydevsync._loss.sharded import sharded_cross_entropy
from pydevsync._migration import migrate

Devices = Sequence[torch.device]

# One that travels packed, and one that travels alone and is reduced in pieces.
_SHAPES = ((19, 5), (67, 8209))


def _check_split_loss(
    name: str, device: torch.device, other: torch.device, dtype: torch.dtype
) -> None:
    """Check a head's loss whose weight is on ``device``, and the rest on ``other``."""
    input = (near_one((300, 8), dtype, other) - 1).requires_grad_()
    weight = (near_one((1001, 8), dtype, device) - 1).requires_grad_()
    labels = torch.randint(1001, (300,))
    if name == "loss":
        loss = cross_entropy(F.linear(migrate(input, device), weight), labels.to(other))
    elif name == "head":
        loss = linear_cross_entropy(input, weight, labels.to(other))
    else:
        first_shard = F.linear(input, migrate(weight[:333], other))
        second_shard = F.linear(migrate(input, device), weight[333:])
        loss = sharded_cross_entropy([first_shard, second_shard], labels, dim=1)
    exact_input = exact(input).requires_grad_()
    exact_weight = exact(weight).requires_grad_()
    expected = F.cross_entropy(F.linear(exact_input, exact_weight), labels)
    (loss * GRAD_OUTPUT).backward()
    (expected * GRAD_OUTPUT).backward()
    compare(loss, expected)
    compare(input.grad, exact_input.grad, cancels=True)
    compare(weight.grad, exact_weight.grad, cancels=True)


def _check_migration(source: torch.device, target: torch.device, dtype: torch.dtype) -> None:
    tensors = [near_one(shape, dtype, source) for shape in (*_SHAPES, (3,), (1, 7))]
    for cast in (None, torch.float32, torch.bfloat16):
        for result, tensor in zip(migrate(tensors, target, dtype=cast), tensors, strict=True):
            compare(result, exact(tensor))


def _compare_all(results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for result, exact_result in zip(results, expected, strict=True):
        compare(result, exact_result)


def _check_copying_collective(name: str, devices: Devices, dtype: torch.dtype) -> None:
    count = len(devices)
    for shape in _SHAPES:
        inputs = [near_one(shape, dtype, device) for device in devices]
        first = exact(inputs[0])
        whole = torch.cat([exact(tensor) for tensor in inputs], 1)
        if name == "broadcast":
            _compare_all(functions.broadcast(inputs[0], devices), [first] * count)
        elif name == "scatter":
            _compare_all(functions.scatter(inputs[0], devices), first.tensor_split(count))
        elif name == "gather":
            gathered = functions.gather(inputs, dim=1)
            compare(gathered, whole)
            compare(functions.gather(inputs, dim=1, out=gathered.zero_()), whole)
        elif name == "all_gather":
            _compare_all(functions.all_gather(inputs, dim=1), [whole] * count)
            rows = torch.cat([exact(tensor) for tensor in inputs])
            _compare_all(functions.all_gather(inputs), [rows] * count)
        else:
            _compare_all(functions.all_to_all(inputs, cat_dim=1), whole.tensor_split(count))


def _check_reducing_collectives(op: str, devices: Devices, dtype: torch.dtype) -> None:
    count = len(devices)
    for shape in _SHAPES:
        inputs = [near_one(shape, dtype, device) for device in devices]
        whole = EXACT_OPS[op](torch.stack([exact(tensor) for tensor in inputs]), 0)
        compare(functions.reduce(inputs, op=op), whole)
        _compare_all(functions.all_reduce(inputs, op=op), [whole] * count)
        _compare_all(functions.reduce_scatter(inputs, op=op), whole.tensor_split(count))


def checks(devices: Devices) -> Iterator[Check]:
    """``devices`` is the CPU and then the accelerators."""
    group = devices[1:] if len(devices) > 2 else [*devices, devices[-1]]
    for dtype in dtypes_on(*devices):
        kind = dtype_name(dtype)
        for index, device in enumerate(devices):
            other = devices[index - 1]
            for name in ("loss", "head", "sharded loss"):
                run = functools.partial(_check_split_loss, name, device, other, dtype)
                yield Check(f"{name}, {kind}, {device} with {other}", run)
        for source, target in itertools.product(devices, repeat=2):
            run = functools.partial(_check_migration, source, target, dtype)
            yield Check(f"migrate, {kind}, {source} to {target}", run)
        for name in ("broadcast", "scatter", "gather", "all_gather", "all_to_all"):
            run = functools.partial(_check_copying_collective, name, group, dtype)
            yield Check(f"{name}, {kind}", run)
        for op in OPS:
            run = functools.partial(_check_reducing_collectives, op, group, dtype)
            yield Check(f"reduce, all_reduce and reduce_scatter, {op}, {kind}", run)
