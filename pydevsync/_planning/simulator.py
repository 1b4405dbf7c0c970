"""Carries out torch's operators on stand-ins, and records their memory and their work."""

from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._planning import values
from pydevsync._planning.calls import Operator, OperatorCall, leaves_of
from pydevsync._planning.flops import count_flops
from pydevsync._planning.gradient_sums import GradientSums
from pydevsync._planning.record import Record
from pydevsync._planning.shapes import META, ShapeCache, run_on_meta
from pydevsync._planning.stand_ins import SharedStorage, StandIn, new_stand_in, stand_in_for
from pydevsync._planning.values import Layout, Operand
from pydevsync._planning.workspaces import workspace_bytes

aten = torch.ops.aten


class _Backup(NamedTuple):
    """A real tensor on the CPU, and its values before the model first wrote to it."""

    tensor: Tensor
    original_values: Tensor


def _is_on_accelerator(value: object) -> bool:
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and device.type not in ("cpu", "meta")


def _reads_to_host(call: OperatorCall) -> bool:
    """Return whether values leave the device, as they do for ``cpu()`` and ``item()``."""
    device = call.kwargs.get("device")
    if device is not None and device.type == "cpu":
        return True
    if torch.Tag.data_dependent_output in call.operator.tags:
        return True
    return any(tensor.is_cpu for tensor in call.written_tensors())


def _has_values(result: Tensor, call: OperatorCall, *, from_known_operands: bool) -> bool:
    """Return whether to keep a way to compute a result: if it is exact, or a guess at integers."""
    if torch.Tag.nondeterministic_seeded in call.operator.tags:
        return False
    return from_known_operands or values.is_integer(result.dtype)


def _as_operand(value: object) -> object:
    return value.as_operand() if isinstance(value, StandIn) else value


def _snapshot(value: object) -> object:
    """Return an argument in a form that later writes do not change, and that keeps no stand-in."""
    if isinstance(value, StandIn):
        return value.as_operand()
    if not isinstance(value, Tensor):
        return value
    if value.is_meta:
        return Operand(contents=None, layout=Layout.of(value))
    return value.detach().clone()


def _to_meta(results: object) -> object:
    if isinstance(results, Tensor):
        return results.to(META)
    if isinstance(results, list | tuple):
        return type(results)(map(_to_meta, results))
    return results


def _replace_tensors(results: object, stand_ins_by_id: dict[int, StandIn]) -> object:
    if isinstance(results, Tensor):
        return stand_ins_by_id[id(results)]
    if isinstance(results, list | tuple):
        return type(results)(_replace_tensors(result, stand_ins_by_id) for result in results)
    return results


class Simulator:
    """The handler of a dispatch mode under which nothing is allocated on an accelerator."""

    def __init__(self, record: Record, device: torch.device, gradient_sums: GradientSums) -> None:
        self._record = record
        self._gradient_sums = gradient_sums
        self._device = device
        self._shapes = ShapeCache()
        self._backups: dict[int, _Backup] = {}

    def dispatch(
        self, operator: Operator, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        call = OperatorCall(operator, args, kwargs)
        with _torch_private.without_function_modes():
            if not any(map(_is_on_accelerator, call.leaves())):
                return self._run_on_host(call)
            call = call.map_arguments(self._to_stand_in)
            if _reads_to_host(call):
                self._back_up_written_tensors(call)
                return self._run_with_values(call)
            if kwargs.get("device") == META:
                return run_on_meta(call)
            return self._simulate(call)

    def undo_writes(self) -> None:
        """Restore the real tensors on the CPU that the model has written to."""
        for tensor, original_values in reversed(self._backups.values()):
            if tensor.shape == original_values.shape:
                tensor.data.copy_(original_values)
        self._backups.clear()

    def _back_up_written_tensors(self, call: OperatorCall) -> None:
        for tensor in call.written_tensors():
            if tensor.is_cpu and id(tensor) not in self._backups:
                self._backups[id(tensor)] = _Backup(tensor, tensor.detach().clone())

    def _run_on_host(self, call: OperatorCall) -> object:
        self._back_up_written_tensors(call)
        result = call.run()
        if call.operator is aten.rand.default:
            assert isinstance(result, Tensor)
            # A model drops a layer if such a number is small. The peak comes when it drops none.
            if result.numel() == 1:
                result.fill_(1 - torch.finfo(result.dtype).eps)
        return result

    def _to_stand_in(self, value: object) -> object:
        """Replace a real tensor on an accelerator, such as a new constant, by a stand-in."""
        if isinstance(value, StandIn) or not isinstance(value, Tensor) or value.is_cpu:
            return value
        return stand_in_for(value, self._record, self._device, owner=None)

    def _run_with_values(self, call: OperatorCall) -> object:
        """Run an operator on the CPU, with its operands' values or guesses at them."""
        call = call.map_arguments(_as_operand)
        if any(operand.is_guess for operand in values.operands_in(call)):
            self._record.has_guesses = True
        return values.run_on_cpu(call)

    def _meta_results(self, call: OperatorCall, operands: list[StandIn]) -> object:
        """Return an operator's results on the meta device, also if their shapes need values."""
        try:
            return self._shapes.run(call, operands)
        except RuntimeError:
            needs_values = torch.Tag.dynamic_output_shape in call.operator.tags
            is_small = all(operand.numel() <= values.MAX_GUESSED_ELEMENTS for operand in operands)
            if call.is_mutating() or not (needs_values or is_small):
                raise
        return _to_meta(self._run_with_values(call))

    def _simulate(self, call: OperatorCall) -> object:
        """Return an operator's results as stand-ins, and record what it would take on a device."""
        operands = [leaf for leaf in call.leaves() if type(leaf) is StandIn]
        # A copy is the one operator that takes tensors on two devices. It runs at its destination.
        on_one_device = operands[:1] if call.operator is aten.copy_.default else operands
        owner = self._record.colocate([operand.allocation for operand in on_one_device])
        # This is asked first, since a write changes the answer.
        are_known = all(operand.shared_storage.contents is not None for operand in operands)

        meta_results = self._meta_results(call, operands)
        for tensor in call.written_tensors():
            assert isinstance(tensor, StandIn)
            has_values = _has_values(tensor, call, from_known_operands=are_known)
            self._note_write(call, tensor, has_values=has_values)
        results = self._wrap_results(
            call, operands, meta_results, owner=owner, from_known_operands=are_known
        )

        if not self._record.is_forward and isinstance(results, StandIn):
            self._gradient_sums.note(call.operator, operands, results)
        self._record.add_work(owner, operations=count_flops(call, results))
        workspace = workspace_bytes(call)
        if workspace > 0:
            self._record.free(self._record.allocate(workspace, owner))
        return results

    def _wrap_results(
        self,
        call: OperatorCall,
        operands: list[StandIn],
        meta_results: object,
        *,
        owner: int | None,
        from_known_operands: bool,
    ) -> object:
        """Give each result a stand-in, and an allocation unless it is an operand or a view."""
        stand_ins = {id(operand.meta_tensor): operand for operand in operands}
        storages = {
            id(operand.meta_tensor.untyped_storage()): operand.shared_storage
            for operand in operands
        }
        for index, result in enumerate(leaves_of(meta_results)):
            if not isinstance(result, Tensor) or id(result) in stand_ins:
                continue
            meta_storage = result.untyped_storage()
            if id(meta_storage) not in storages:
                size = meta_storage.nbytes()
                self._record.add_work(owner, written_bytes=size)
                storage = SharedStorage(self._record, self._record.allocate(size, owner))
                if _has_values(result, call, from_known_operands=from_known_operands):
                    snapshot = call.map_arguments(_snapshot)
                    storage.contents = values.contents_of_result(snapshot, index, Layout.of(result))
                storages[id(meta_storage)] = storage
            stand_ins[id(result)] = new_stand_in(result, storages[id(meta_storage)], self._device)
        return _replace_tensors(meta_results, stand_ins)

    def _note_write(self, call: OperatorCall, tensor: StandIn, *, has_values: bool) -> None:
        """Bring a stand-in up to date with its meta tensor, to which the operator has written."""
        meta_tensor = tensor.meta_tensor
        storage = tensor.shared_storage
        if meta_tensor.shape != tensor.shape or meta_tensor.stride() != tensor.stride():
            _torch_private.take_layout(tensor, new_stand_in(meta_tensor, storage, self._device))
            size = self._record.allocated_size(meta_tensor.untyped_storage().nbytes())
            if storage.allocation.source is None and size > storage.allocation.size:
                storage.allocation.size = size
                storage.contents = None
        if torch.Tag.inplace_view in call.operator.tags:
            return
        if not has_values:
            storage.contents = None
            return
        written = tensor.as_operand()
        snapshot = call.map_arguments(
            lambda value: written if value is tensor else _snapshot(value)
        )
        storage.contents = values.contents_after_write(snapshot, written)
