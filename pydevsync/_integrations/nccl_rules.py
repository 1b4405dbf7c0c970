"""Lets gloo stand in for NCCL, by adding what only NCCL does.

That is collectives on lists of unequal tensors and on flat memory of any shape, averages of
integers, and a reduce that leaves the other ranks' tensors as they were.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._patches import Handler, Patch
from pydevsync._torch_private import Feature

# A method of ProcessGroup. Each rule gets torch's own, and the arguments that torch.distributed
# passes to it, of which the last are the options.
Method = Callable[..., Any]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _sizes(tensors: list[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _are_uneven(tensors: list[Tensor]) -> bool:
    return len({tensor.shape for tensor in tensors}) > 1


def _written(outputs: list[Tensor], values: list[Tensor]) -> Any:
    """Write the values to the outputs, and return the work of a collective that has done so."""
    for output, value in zip(outputs, values, strict=True):
        output.detach().copy_(value.view_as(output))
    return _torch_private.finished_work(outputs)


def _total(group: Any, tensors: list[Tensor], operator: Any) -> Tensor:
    """Return the reduction over the ranks of the joined tensors."""
    total = _joined(tensors)
    options = dist.AllreduceOptions()
    options.reduceOp = operator
    group.allreduce([total], options).wait()
    return total


def _all_to_all(method: Method, group: Any, outputs: Any, inputs: Any, options: Any) -> Any:
    # One rank cannot tell from its own tensors whether those of the others are equal.
    sent = _joined(inputs)
    received = sent.new_empty(sum(_sizes(outputs)))
    group.alltoall_base(received, sent, _sizes(outputs), _sizes(inputs)).wait()
    return _written(outputs, received.split(_sizes(outputs)))


def _all_gather(method: Method, group: Any, outputs: Any, inputs: Any, options: Any) -> Any:
    if not _are_uneven(outputs[0]):
        return method(group, outputs, inputs, options)
    return _all_to_all(method, group, outputs[0], inputs * group.size(), options)


def _all_reduce(method: Method, group: Any, tensors: Any, options: Any) -> Any:
    has_fractions = tensors[0].is_floating_point() or tensors[0].is_complex()
    if has_fractions or options.reduceOp != dist.ReduceOp.AVG:
        return method(group, tensors, options)
    total = _total(group, tensors, dist.ReduceOp.SUM)
    return _written(tensors, [total.div_(group.size(), rounding_mode="trunc")])


def _reduce(method: Method, group: Any, tensors: Any, options: Any) -> Any:
    total = _total(group, tensors, options.reduceOp)
    if group.rank() == options.rootRank:
        return _written(tensors, [total])
    return _torch_private.finished_work(tensors)


def _reduce_scatter(method: Method, group: Any, outputs: Any, inputs: Any, options: Any) -> Any:
    if not _are_uneven(inputs[0]):
        return method(group, outputs, inputs, options)
    pieces = _total(group, inputs[0], options.reduceOp).split(_sizes(inputs[0]))
    return _written(outputs, [pieces[group.rank()]])


def _on_flat_memory(method: Method, group: Any, output: Tensor, input: Tensor, options: Any) -> Any:
    if output.is_contiguous() and input.is_contiguous():
        return method(group, output.view(-1), input.view(-1), options)
    return method(group, output, input, options)


def _first_tensor(value: Any) -> Any:
    while isinstance(value, list) and value:
        value = value[0]
    return value


def _follow(
    rule: Handler, device_type: str, method: Method, group: Any, *args: Any, **kwargs: Any
) -> Any:
    """Send a call to the rule if it has torch.distributed's form, and is on that type of device."""
    if kwargs or len(args) < 2 or not type(args[-1]).__name__.endswith("Options"):
        return method(group, *args, **kwargs)
    tensor = _first_tensor(args[0])
    if isinstance(tensor, Tensor) and tensor.device.type == device_type and not tensor.is_sparse:
        return rule(method, group, *args)
    return method(group, *args)


def _has_groups() -> bool:
    return dist.is_available() and _torch_private.supports(Feature.NCCL_RULES)


def _is_flat_collective(name: str) -> bool:
    return _has_groups() and name in _torch_private.flat_collective_names()


def patches(device_type: str) -> Iterator[Patch]:
    """Yield the patches that give every group NCCL's rules, for tensors on this type of device."""
    rules: dict[str, Handler] = {
        "alltoall": _all_to_all,
        "allgather": _all_gather,
        "allreduce": _all_reduce,
        "reduce": _reduce,
        "reduce_scatter": _reduce_scatter,
    }
    patch = functools.partial(
        Patch,
        owner="torch.distributed:ProcessGroup",
        reason="gloo takes the calls that only NCCL does.",
        feature=Feature.NCCL_RULES.value,
    )
    for name, rule in rules.items():
        yield patch(
            name=name, value=functools.partial(_follow, rule, device_type), only_if=_has_groups
        )
    # Each of the two has an older and a newer name.
    for name in (
        "all_gather_single",
        "reduce_scatter_single",
        "_allgather_base",
        "_reduce_scatter_base",
    ):
        yield patch(
            name=name,
            value=functools.partial(_follow, _on_flat_memory, device_type),
            only_if=functools.partial(_is_flat_collective, name),
        )
