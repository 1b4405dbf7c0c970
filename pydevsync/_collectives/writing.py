"""Results that are written into the caller's tensors: ``out=``, and the collectives in place."""

from collections.abc import Sequence
from typing import Any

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


def _obstacle(tensor: Tensor) -> tuple[str, str] | None:
    """Return why a tensor cannot be overwritten, and what would allow it."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return "requires a gradient", "call this under torch.no_grad()"
    if _torch_private.is_traced() or not memory.is_dense(tensor):
        return None
    if not (tensor.is_contiguous() or memory.has_one_address_each(tensor)):
        return "has elements that share memory", "clone it first"
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return "was made in inference mode", "call this in that mode"
    return None


def _first_obstacle(tensors: Tensors) -> tuple[int, str, str] | None:
    """Return the index of the first tensor that cannot be overwritten, with its obstacle."""
    if (
        not _torch_private.is_traced()
        and memory.are_materialized(tensors)
        and memory.are_contiguous(tensors)
        and not memory.any_requires_grad(tensors)
        and not any(map(Tensor.is_inference, tensors))
    ):
        return None
    for index, tensor in enumerate(tensors):
        if obstacle := _obstacle(tensor):
            return index, *obstacle
    return None


def check_writable(operands: Operands) -> None:
    """Raise unless the result of a collective can be written over every tensor."""
    operands.check_stored()
    for tree, row in enumerate(operands.rows):
        if found := _first_obstacle(row):
            leaf, problem, fix = found
            raise ValueError(
                f"{operands.caller}: {operands.about(tree, leaf)}, and {problem}. Use all_reduce, or "
                f"{fix}."
            )


def write_back(targets: Tensors, sources: Tensors) -> None:
    with torch.no_grad():
        if _torch_private.is_traced() or not memory.are_materialized([*targets, *sources]):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
        else:
            torch.autograd.graph.increment_version(targets)
            copy_all([targets], sources)


def _result_shapes(operands: Operands, join: int | None) -> Sequence[Sequence[int]]:
    if join is None:
        return memory.shapes(operands.rows[0])
    shapes = []
    for pieces in zip(*operands.rows, strict=True):
        shape = list(pieces[0].shape)
        shape[join] = sum(piece.shape[join] for piece in pieces)
        shapes.append(tuple(shape))
    return shapes


class Out:
    """The ``out`` argument of a collective with one result. Making it checks all of it."""

    def __init__(
        self, out: Any, operands: Operands, device: DeviceLike | None, join: int | None
    ) -> None:
        self._operands = operands
        self.tensors: Tensors = operands.tensors_like(out, "out")
        if not torch.compiler.is_compiling():
            self.tensors = memory.TensorList(self.tensors)
        self._check_no_gradient_is_lost()
        self._check_fit(join)
        self._check_devices(device)
        self._check_writable(out)

    def _about(self, leaf: int) -> str:
        name = f"out{self._operands.subscripts(leaf)}"
        return f"{self._operands.caller}: {name} is {describe(self.tensors[leaf])}"

    def _check_no_gradient_is_lost(self) -> None:
        operands = self._operands
        for tree, row in enumerate(operands.rows):
            if torch.is_grad_enabled() and memory.any_requires_grad(row):
                leaf = [tensor.requires_grad for tensor in row].index(True)
                raise ValueError(
                    f"{operands.caller}: {operands.name(tree, leaf)} requires a gradient, but a call "
                    "with out= is not differentiable. Leave out= out, or call this under "
                    "torch.no_grad()."
                )

    def _check_fit(self, join: int | None) -> None:
        models = self._operands.rows[0]
        if join is None and memory.are_alike(self.tensors, models):
            return
        shapes = _result_shapes(self._operands, join)
        for leaf, (tensor, model) in enumerate(zip(self.tensors, models, strict=True)):
            if tensor.shape != shapes[leaf] or tensor.dtype != model.dtype:
                raise ValueError(
                    f"{self._about(leaf)}, but must have the result's shape {tuple(shapes[leaf])} "
                    f"and its dtype {model.dtype}."
                )

    def _check_devices(self, device: DeviceLike | None) -> None:
        wanted = None if device is None else resolve_device(device, self._operands.caller)
        places = memory.devices(self.tensors)
        for present in dict.fromkeys(places[:1] if is_uniform(places) else places):
            leaf = places.index(present)
            if present.type == "meta":
                raise DeviceMismatch(f"{self._about(leaf)}, which cannot hold values.")
            if wanted is not None and present != wanted:
                raise DeviceMismatch(
                    f"{self._about(leaf)}, but device is {wanted}. Leave device out, since the "
                    "result goes where out is."
                )

    def _check_writable(self, out: Any) -> None:
        if found := _first_obstacle(self.tensors):
            leaf, problem, fix = found
            raise ValueError(f"{self._about(leaf)}, and {problem}. Leave out= out, or {fix}.")
        if _torch_private.is_traced():
            return
        if self._operands.may_hand_out_copies():
            again = self._operands.tensors_like(out, "out")
            for leaf, (tensor, other) in enumerate(zip(self.tensors, again, strict=True)):
                if are_copies(tensor, other):
                    raise ValueError(
                        f"{self._about(leaf)}, a copy that its container makes at each reading, so "
                        "a write to it would be lost."
                    )
        if self._is_dense() and (leaf := memory.first_overlapping(self.tensors)) >= 0:
            raise ValueError(f"{self._about(leaf)}, and shares memory with another tensor of out.")

    def _is_dense(self) -> bool:
        tensors = self.tensors
        if not memory.are_materialized(tensors):
            return False
        return memory.are_contiguous(tensors) or all(map(memory.lie_alike, tensors, tensors))

    def fill(self, plan: Plan) -> None:
        """Write the result straight into the tensors, or by way of new ones if that is unsafe."""
        inputs = self._operands.rows
        if not self.tensors:
            return
        if (
            _torch_private.is_traced()
            or not (self._is_dense() and all(map(memory.are_materialized, inputs)))
            or any(memory.may_overlap(self.tensors, row) for row in inputs)
        ):
            write_back(self.tensors, exchange(inputs, plan)[0])
            return
        with torch.no_grad(), _torch_private.without_function_modes():
            memory.addresses(self.tensors)  # it refuses a freed tensor before any is written
            torch.autograd.graph.increment_version(self.tensors)
            execute_into([self.tensors], inputs, plan)
