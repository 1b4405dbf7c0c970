"""Lets gloo stand in for NCCL, by adding what only NCCL does.

That is collectives on lists of unequal tensors and on flat memory of any shape, averages of
integers, and a reduce that leaves the other ranks' tensors as they were.

A *rule* replaces one method of ``ProcessGroup``. It gets torch's own method, and then the arguments
that torch.distributed passes to it, of which the last are the options.
"""

# A build of torch without torch.distributed lacks the classes that the annotations name.
from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._patches import Handler, Patch
from pydevsync._torch_private import Feature

_Method = Callable[..., "dist.Work"]


class _ReductionOptions(Protocol):
    """The options of any collective that reduces."""

    reduceOp: dist.ReduceOp


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _numels(tensors: list[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _differ_in_shape(tensors: list[Tensor]) -> bool:
    return len({tensor.shape for tensor in tensors}) > 1


def _write_results(outputs: list[Tensor], values: Sequence[Tensor]) -> dist.Work:
    """Write the values to the outputs, and return the work of a collective that has done so."""
    for output, value in zip(outputs, values, strict=True):
        output.detach().copy_(value.view_as(output))
    return _torch_private.finished_work(outputs)


def _reduce_flattened(group: dist.ProcessGroup, tensors: list[Tensor], op: dist.ReduceOp) -> Tensor:
    """Return the reduction over the ranks of the tensors, as one new flat tensor."""
    reduced = _flatten(tensors)
    options = dist.AllreduceOptions()
    options.reduceOp = op
    group.allreduce([reduced], options).wait()
    return reduced


def _all_to_all(
    method: _Method,
    group: dist.ProcessGroup,
    outputs: list[Tensor],
    inputs: list[Tensor],
    options: object,
) -> dist.Work:
    """Exchange tensors of any sizes.

    It never calls torch's method, since a rank cannot tell whether the others' tensors are equal.
    """
    sent = _flatten(inputs)
    output_sizes = _numels(outputs)
    received = sent.new_empty(sum(output_sizes))
    group.alltoall_base(received, sent, output_sizes, _numels(inputs)).wait()
    return _write_results(outputs, received.split(output_sizes))


def _all_gather(
    method: _Method,
    group: dist.ProcessGroup,
    output_lists: list[list[Tensor]],
    inputs: list[Tensor],
    options: object,
) -> dist.Work:
    """Gather tensors that may differ in shape."""
    outputs = output_lists[0]
    if not _differ_in_shape(outputs):
        return method(group, output_lists, inputs, options)
    input_for_each_rank = inputs * group.size()
    return _all_to_all(method, group, outputs, input_for_each_rank, options)


def _all_reduce(
    method: _Method, group: dist.ProcessGroup, tensors: list[Tensor], options: _ReductionOptions
) -> dist.Work:
    """Reduce on every rank, and also average integers, rounding towards zero."""
    is_integral = not (tensors[0].is_floating_point() or tensors[0].is_complex())
    is_average = options.reduceOp == dist.ReduceOp.AVG  # type: ignore[comparison-overlap]
    if not (is_integral and is_average):
        return method(group, tensors, options)
    total = _reduce_flattened(group, tensors, dist.ReduceOp(dist.ReduceOp.SUM))
    average = total.div_(group.size(), rounding_mode="trunc")
    return _write_results(tensors, [average])


def _reduce(
    method: _Method, group: dist.ProcessGroup, tensors: list[Tensor], options: dist.ReduceOptions
) -> dist.Work:
    """Reduce to the root, and leave the other ranks' tensors as they were."""
    reduced = _reduce_flattened(group, tensors, options.reduceOp)
    if group.rank() == options.rootRank:
        return _write_results(tensors, [reduced])
    return _torch_private.finished_work(tensors)


def _reduce_scatter(
    method: _Method,
    group: dist.ProcessGroup,
    outputs: list[Tensor],
    input_lists: list[list[Tensor]],
    options: _ReductionOptions,
) -> dist.Work:
    """Reduce and scatter tensors that may differ in shape."""
    inputs = input_lists[0]
    if not _differ_in_shape(inputs):
        return method(group, outputs, input_lists, options)
    pieces = _reduce_flattened(group, inputs, options.reduceOp).split(_numels(inputs))
    return _write_results(outputs, [pieces[group.rank()]])


def _run_on_flat_views(
    method: _Method, group: dist.ProcessGroup, output: Tensor, input: Tensor, options: object
) -> dist.Work:
    """Run a collective on two single tensors, whose shapes NCCL ignores."""
    if output.is_contiguous() and input.is_contiguous():
        return method(group, output.view(-1), input.view(-1), options)
    return method(group, output, input, options)


def _first_item(value: object) -> object:
    """Return the first item of nested lists, or the value itself if it is no list."""
    while isinstance(value, list) and value:
        value = value[0]
    return value


def _apply_rule(
    rule: Handler,
    device_type: str,
    method: _Method,
    group: dist.ProcessGroup,
    *args: object,
    **kwargs: object,
) -> object:
    """Send a call to the rule if it has torch.distributed's form, and is on that type of device."""
    ends_with_options = len(args) >= 2 and type(args[-1]).__name__.endswith("Options")
    if kwargs or not ends_with_options:
        return method(group, *args, **kwargs)
    tensor = _first_item(args[0])
    if isinstance(tensor, Tensor) and tensor.device.type == device_type and not tensor.is_sparse:
        return rule(method, group, *args)
    return method(group, *args)


def _can_patch_groups() -> bool:
    return dist.is_available() and _torch_private.supports(Feature.NCCL_RULES)


def _is_flat_collective_of_this_torch(name: str) -> bool:
    return _can_patch_groups() and name in _torch_private.flat_collective_names()


_RULES: dict[str, Handler] = {
    "alltoall": _all_to_all,
    "allgather": _all_gather,
    "allreduce": _all_reduce,
    "reduce": _reduce,
    "reduce_scatter": _reduce_scatter,
}
# These are two methods, under their newer and their older names.
_FLAT_COLLECTIVES = (
    "all_gather_single",
    "reduce_scatter_single",
    "_allgather_base",
    "_reduce_scatter_base",
)


def patches(device_type: str) -> Iterator[Patch]:
    """Yield the patches that give every group NCCL's rules, for tensors on this type of device."""
    group_patch = functools.partial(
        Patch,
        owner="torch.distributed:ProcessGroup",
        reason="gloo lacks some of NCCL's behaviour, such as unequal lists and integer averages.",
        feature=Feature.NCCL_RULES.value,
    )
    for name, rule in _RULES.items():
        yield group_patch(
            name=name,
            value=functools.partial(_apply_rule, rule, device_type),
            only_if=_can_patch_groups,
        )
    for name in _FLAT_COLLECTIVES:
        yield group_patch(
            name=name,
            value=functools.partial(_apply_rule, _run_on_flat_views, device_type),
            only_if=functools.partial(_is_flat_collective_of_this_torch, name),
        )
