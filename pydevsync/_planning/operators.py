"""Carries out torch's operators on stand-ins, and records their memory and their work."""

import functools
from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._planning import costs, values
from pydevsync._planning.gradient_sums import GradientSums
from pydevsync._planning.record import Record
from pydevsync._planning.shapes import META, Shapes, run_on_meta
from pydevsync._planning.stand_ins import StandIn, Storage, new_stand_in, stand_in_for
from pydevsync._planning.values import Arguments, Layout, Operand, leaves_of, map_arguments

aten = torch.ops.aten


@functools.cache
def _written_arguments(operator: Any) -> list[int | str]:
    return _torch_private.written_arguments(operator)


def _written_by(operator: Any, arguments: Arguments) -> list[Any]:
    """Return the arguments that an operator writes to."""
    if not _written_arguments(operator):
        return []
    args, kwargs = arguments
    given = dict(enumerate(args)) | kwargs
    written = [given[key] for key in _written_arguments(operator) if given.get(key) is not None]
    return list(leaves_of(written))


def _is_on_accelerator(value: object) -> bool:
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and device.type not in ("cpu", "meta")


def _frozen(value: Any) -> Any:
    """Return an argument in a form that later writes do not change, and that keeps no stand-in."""
    if isinstance(value, StandIn):
        return value.as_operand()
    if isinstance(value, Tensor):
        return Operand(None, Layout.of(value)) if value.is_meta else value.detach().clone()
    return value


class Operators:
    """The handler of a dispatch mode under which nothing is allocated on an accelerator."""

    def __init__(self, record: Record, device: torch.device, sums: GradientSums) -> None:
        self._record = record
        self._sums = sums
        self._device = device
        self._shapes = Shapes()
        self._overwritten: dict[int, tuple[Tensor, Tensor]] = {}

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with _torch_private.without_function_modes():
            if not any(map(_is_on_accelerator, leaves_of(*args, *kwargs.values()))):
                return self._run_on_host(operator, (args, kwargs))
            arguments = map_arguments(self._without_memory, (args, kwargs))
            if self._reads_to_host(operator, arguments):
                self._keep_overwritten(operator, arguments)
                return self._read(operator, arguments)
            if kwargs.get("device") == META:
                return run_on_meta(operator, arguments)
            return self._simulate(operator, arguments)

    def undo_writes(self) -> None:
        """Restore the real tensors on the CPU that the model has written to."""
        for tensor, before in reversed(self._overwritten.values()):
            if tensor.shape == before.shape:
                tensor.data.copy_(before)
        self._overwritten.clear()

    def _keep_overwritten(self, operator: Any, arguments: Arguments) -> None:
        for tensor in _written_by(operator, arguments):
            if tensor.is_cpu and id(tensor) not in self._overwritten:
                self._overwritten[id(tensor)] = tensor, tensor.detach().clone()

    def _run_on_host(self, operator: Any, arguments: Arguments) -> Any:
        self._keep_overwritten(operator, arguments)
        args, kwargs = arguments
        result = operator(*args, **kwargs)
        if operator is aten.rand.default and result.numel() == 1:
            # A model drops a layer if such a number is small. The peak comes when it drops none.
            result.fill_(1 - torch.finfo(result.dtype).eps)
        return result

    def _without_memory(self, value: Any) -> Any:
        """Replace a real tensor on an accelerator, such as a new constant, by a stand-in."""
        if isinstance(value, StandIn) or not isinstance(value, Tensor):
            return value
        if value.is_cpu:
            return value
        return stand_in_for(value, self._record, self._device, place=None)

    def _reads_to_host(self, operator: Any, arguments: Arguments) -> bool:
        device = arguments[1].get("device")
        if device is not None and device.type == "cpu":
            return True
        if torch.Tag.data_dependent_output in operator.tags:
            return True
        return any(tensor.is_cpu for tensor in _written_by(operator, arguments))

    def _read(self, operator: Any, arguments: Arguments) -> Any:
        def as_operand(value: Any) -> Any:
            return value.as_operand() if isinstance(value, StandIn) else value

        arguments = map_arguments(as_operand, arguments)
        if any(operand.is_guess for operand in values.operands_in(arguments)):
            self._record.has_guesses = True
        return values.run_on_cpu(operator, arguments)

    def _results(self, operator: Any, arguments: Arguments, operands: list[StandIn]) -> Any:
        """Return an operator's results on the meta device, also if their shapes need values."""
        try:
            return self._shapes.results(operator, arguments, operands)
        except RuntimeError:
            needs_values = torch.Tag.dynamic_output_shape in operator.tags
            is_small = all(each.numel() <= values.MOST_GUESSED_ELEMENTS for each in operands)
            if _written_arguments(operator) or not (needs_values or is_small):
                raise
        results = self._read(operator, arguments)
        if isinstance(results, Tensor):
            return results.to(META)
        if isinstance(results, list | tuple):
            return type(results)(each.to(META) if each is not None else None for each in results)
        return results

    def _simulate(self, operator: Any, arguments: Arguments) -> Any:
        args, kwargs = arguments
        operands = [leaf for leaf in leaves_of(*args, *kwargs.values()) if type(leaf) is StandIn]
        # A copy is the one operator that takes tensors on two devices.
        meeting = operands[:1] if operator is aten.copy_.default else operands
        place = self._record.meet([operand.shared.allocation for operand in meeting])
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        is_known = all(operand.shared.contents is not None for operand in operands)

        def has_values(tensor: Tensor) -> bool:
            return not is_random and (is_known or values.is_integer(tensor.dtype))

        results = self._results(operator, arguments, operands)
        for tensor in _written_by(operator, arguments):
            self._note_write(operator, arguments, tensor, has_values=has_values(tensor))

        wrapped = {id(operand.twin): operand for operand in operands}
        storages = {id(operand.twin.untyped_storage()): operand.shared for operand in operands}
        written_bytes = 0
        for index, twin in enumerate(leaves_of(results)):
            if not isinstance(twin, Tensor) or id(twin) in wrapped:
                continue
            storage = twin.untyped_storage()
            if id(storage) not in storages:
                written_bytes += storage.nbytes()
                shared = Storage(self._record, self._record.allocate(storage.nbytes(), place))
                if has_values(twin):
                    frozen = map_arguments(_frozen, arguments)
                    layout = Layout.of(twin)
                    shared.contents = values.contents_of_result(operator, frozen, index, layout)
                storages[id(storage)] = shared
            wrapped[id(twin)] = new_stand_in(twin, storages[id(storage)], self._device)

        results = _replaced(results, wrapped)
        if not self._record.is_forward and isinstance(results, StandIn):
            self._sums.note(operator, operands, results)
        self._record.add_work(place, costs.operations(operator, arguments, results), written_bytes)
        if workspace := costs.workspace_bytes(operator, arguments):
            self._record.free(self._record.allocate(workspace, place))
        return results

    def _note_write(
        self, operator: Any, arguments: Arguments, tensor: StandIn, *, has_values: bool
    ) -> None:
        """Bring a tensor up to date with its twin, to which the operator has written."""
        twin = tensor.twin
        shared = tensor.shared
        if (twin.shape, twin.stride()) != (tensor.shape, tensor.stride()):
            _torch_private.take_layout(tensor, new_stand_in(twin, shared, self._device))
            size = self._record.rounded(twin.untyped_storage().nbytes())
            if shared.allocation.source is None and size > shared.allocation.size:
                shared.allocation.size = size
                shared.contents = None
        if torch.Tag.inplace_view in operator.tags:
            return
        if not has_values:
            shared.contents = None
            return
        written = tensor.as_operand()
        frozen = map_arguments(lambda each: written if each is tensor else _frozen(each), arguments)
        shared.contents = values.contents_after_write(operator, frozen, written)


def _replaced(results: Any, stand_ins: dict[int, StandIn]) -> Any:
    if isinstance(results, Tensor):
        return stand_ins[id(results)]
    if isinstance(results, list | tuple):
        return type(results)(_replaced(result, stand_ins) for result in results)
    return results
