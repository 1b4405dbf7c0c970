"""Writes results into the user's tensors, for ``out=`` and for the collectives in place."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.exchange import exchange
from pydevsync._collectives.execution import execute_into
from pydevsync._collectives.operands import Operands, are_copies
from pydevsync._collectives.plan import Plan
from pydevsync._devices import DeviceLike, resolve_device
from pydevsync._errors import DeviceMismatch, describe
from pydevsync._transport.copies import copy_all, is_uniform


class _Unwritable(NamedTuple):
    """A tensor that cannot be overwritten: its index, why not, and what would allow it."""

    leaf: int
    problem: str
    fix: str


def _find_unwritable(tensors: Tensors) -> _Unwritable | None:
    """Return the first tensor that cannot be overwritten, if there is one."""
    is_traced = _torch_private.is_traced()
    # The usual case is settled for the whole list, without a Python loop.
    if (
        not is_traced
        and memory.are_materialized(tensors)
        and memory.are_contiguous(tensors)
        and not memory.any_requires_grad(tensors)
        and not any(map(Tensor.is_inference, tensors))
    ):
        return None
    for leaf, tensor in enumerate(tensors):
        if tensor.requires_grad and torch.is_grad_enabled():
            return _Unwritable(leaf, "requires a gradient", "call this under torch.no_grad()")
        if is_traced or not memory.is_dense(tensor):
            continue
        if not (tensor.is_contiguous() or memory.has_one_address_each(tensor)):
            return _Unwritable(leaf, "has elements that share memory", "clone it first")
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            return _Unwritable(leaf, "was made in inference mode", "call this in that mode")
    return None


def check_writable(operands: Operands) -> None:
    """Raise unless the result of a collective can be written over every tensor."""
    operands.check_no_copies()
    for tree, tensors in enumerate(operands.rows):
        unwritable = _find_unwritable(tensors)
        if unwritable is not None:
            raise ValueError(
                f"{operands.caller}: {operands.describe_tensor(tree, unwritable.leaf)}, and "
                f"{unwritable.problem}. Use all_reduce, or {unwritable.fix}."
            )


def write_back(targets: Tensors, sources: Tensors) -> None:
    """Copy each source over its target, so that a graph which has saved the target notices."""
    with torch.no_grad():
        if _torch_private.is_traced() or not memory.are_materialized([*targets, *sources]):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
        else:
            torch.autograd.graph.increment_version(targets)
            copy_all([targets], sources)


def _result_shapes(operands: Operands, cat_dim: int | None) -> Sequence[Sequence[int]]:
    if cat_dim is None:
        return memory.shapes(operands.rows[0])
    shapes = []
    for pieces in zip(*operands.rows, strict=True):
        shape = list(pieces[0].shape)
        shape[cat_dim] = sum(piece.shape[cat_dim] for piece in pieces)
        shapes.append(tuple(shape))
    return shapes


class Out:
    """The ``out`` argument of ``gather`` or ``reduce``. The constructor checks all of it."""

    def __init__(
        self, out: object, operands: Operands, device: DeviceLike | None, cat_dim: int | None
    ) -> None:
        self._operands = operands
        self.tensors: Tensors = operands.tensors_like(out, "out")
        if not torch.compiler.is_compiling():
            self.tensors = memory.TensorList(self.tensors)
        self._check_no_gradient_is_lost()
        self._check_shapes_and_dtypes(cat_dim)
        self._check_devices(device)
        self._check_writable(out)

    def _error_start(self, leaf: int) -> str:
        """Return the start of an error about one tensor: the caller, its path and what it is."""
        path = f"out{self._operands.subscripts(leaf)}"
        return f"{self._operands.caller}: {path} is {describe(self.tensors[leaf])}"

    def _check_no_gradient_is_lost(self) -> None:
        if not torch.is_grad_enabled():
            return
        operands = self._operands
        for tree, tensors in enumerate(operands.rows):
            if memory.any_requires_grad(tensors):
                leaf = [tensor.requires_grad for tensor in tensors].index(True)
                raise ValueError(
                    f"{operands.caller}: {operands.tensor_path(tree, leaf)} requires a gradient, "
                    "but a call with out= is not differentiable. Leave out= out, or call this "
                    "under torch.no_grad()."
                )

    def _check_shapes_and_dtypes(self, cat_dim: int | None) -> None:
        first_input = self._operands.rows[0]
        if cat_dim is None and memory.are_alike(self.tensors, first_input):
            return
        shapes = _result_shapes(self._operands, cat_dim)
        for leaf, tensor in enumerate(self.tensors):
            dtype = first_input[leaf].dtype
            if tensor.shape != shapes[leaf] or tensor.dtype != dtype:
                raise ValueError(
                    f"{self._error_start(leaf)}, but must have the result's shape "
                    f"{tuple(shapes[leaf])} and its dtype {dtype}."
                )

    def _check_devices(self, device: DeviceLike | None) -> None:
        requested = None if device is None else resolve_device(device, self._operands.caller)
        devices = memory.devices(self.tensors)
        distinct = devices[:1] if is_uniform(devices) else list(dict.fromkeys(devices))
        for actual in distinct:
            leaf = devices.index(actual)
            if actual.type == "meta":
                raise DeviceMismatch(f"{self._error_start(leaf)}, which cannot hold values.")
            if requested is not None and actual != requested:
                raise DeviceMismatch(
                    f"{self._error_start(leaf)}, but device is {requested}. Leave device out, "
                    "since the result goes where out is."
                )

    def _check_writable(self, out: object) -> None:
        unwritable = _find_unwritable(self.tensors)
        if unwritable is not None:
            raise ValueError(
                f"{self._error_start(unwritable.leaf)}, and {unwritable.problem}. Leave out= out, "
                f"or {unwritable.fix}."
            )
        if _torch_private.is_traced():
            return
        if self._operands.may_hand_out_copies():
            reread = self._operands.tensors_like(out, "out")
            for leaf, (tensor, other) in enumerate(zip(self.tensors, reread, strict=True)):
                if are_copies(tensor, other):
                    raise ValueError(
                        f"{self._error_start(leaf)}, a copy that its container makes at each "
                        "reading, so a write to it would be lost."
                    )
        if self._has_no_gaps():
            leaf = memory.first_overlapping(self.tensors)
            if leaf >= 0:
                raise ValueError(
                    f"{self._error_start(leaf)}, and shares memory with another tensor of out."
                )

    def _has_no_gaps(self) -> bool:
        """Return whether each tensor is materialized, and fills one stretch of memory."""
        tensors = self.tensors
        if not memory.are_materialized(tensors):
            return False
        return memory.are_contiguous(tensors) or all(map(memory.has_no_gaps, tensors))

    def _can_write_directly(self, inputs: Sequence[Tensors]) -> bool:
        return (
            not _torch_private.is_traced()
            and self._has_no_gaps()
            and all(map(memory.are_materialized, inputs))
            and not any(memory.may_overlap(self.tensors, tensors) for tensors in inputs)
        )

    def fill(self, plan: Plan) -> None:
        """Write the result straight into the tensors, or by way of new ones if that is unsafe."""
        if not self.tensors:
            return
        inputs = self._operands.rows
        if not self._can_write_directly(inputs):
            (result,) = exchange(inputs, plan)
            write_back(self.tensors, result)
            return
        with torch.no_grad(), _torch_private.without_function_modes():
            memory.addresses(self.tensors)  # This raises for a freed tensor, before any is written.
            torch.autograd.graph.increment_version(self.tensors)
            execute_into([self.tensors], inputs, plan)
