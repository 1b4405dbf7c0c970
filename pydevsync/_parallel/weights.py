"""Gives each replica a tensor for every one of the model's, which passes for the original."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._backends import is_capturing, memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.exchange import copy_with_separate_nodes
from pydevsync._collectives.plan import Devices, Plan
from pydevsync._parallel import weight_gradients
from pydevsync._parallel.resident import ResidentWeights, TensorsById
from pydevsync._parallel.reuse import LastStep


def _is_parameter_subclass(tensor: Tensor) -> bool:
    """Return whether it is a dense parameter with a class of its own, as a quantized weight is."""
    if type(tensor) is nn.Parameter or not issubclass(type(tensor), nn.Parameter):
        return False
    return tensor.layout is torch.strided and not _torch_private.has_own_dispatch(tensor)


def without_class(tensor: Tensor) -> Tensor:
    """Return a tensor that is safe to copy. The ``to`` of a quantized weight moves its scales."""
    return tensor.as_subclass(Tensor) if _is_parameter_subclass(tensor) else tensor


def with_class_of(original: Tensor, copy: Tensor) -> Tensor:
    """Return the copy with the original's class, or the mark of a parameter, and its attributes."""
    if _is_parameter_subclass(original):
        copy = copy.as_subclass(type(original))
    elif type(original) is nn.Parameter and type(copy) is not nn.Parameter:
        _torch_private.mark_parameters([copy])
    if vars(original):
        vars(copy).update(vars(original))
    return copy


def send_all(tensors: Tensors, targets: Devices) -> list[list[Tensor]]:
    """Return new copies that pass for the originals. Those of leaves share one autograd node.

    Args:
        targets: For each replica, the device of each tensor.
    """
    if not targets:
        return []
    sources = memory.TensorList(map(without_class, tensors))
    plan = Plan(sources=[memory.devices(sources)], targets=targets)
    return [
        list(map(with_class_of, tensors, copies))
        for copies in copy_with_separate_nodes(sources, plan)
    ]


def _send_anew(tensors: TensorsById, devices: Sequence[torch.device]) -> list[TensorsById]:
    """Copy the tensors for each further device. One that is not on the first stays where it is."""
    originals = list(tensors.values())
    sources = memory.devices(originals)
    primary_device, *other_devices = devices
    targets = [
        [device if source == primary_device else source for source in sources]
        for device in other_devices
    ]
    return [dict(zip(tensors, copies, strict=True)) for copies in send_all(originals, targets)]


@contextlib.contextmanager
def _making_resident_tensors() -> Iterator[None]:
    """Turn off grad mode, and inference mode too, whose tensors a training step could not use."""
    with torch.inference_mode(False), torch.no_grad(), _torch_private.without_function_modes():
        yield


def is_recorded() -> bool:
    """Return whether a tracer or a graph capture is recording the step.

    A tracer must see every copy, and neither it nor a capture lets the host read a value.
    """
    return _torch_private.is_traced() or is_capturing()


def _find_aliases(tensors: TensorsById) -> dict[int, int]:
    """Map the id of each tensor that is an earlier one's ``.data`` to the id of that one."""
    addresses = memory.addresses(list(tensors.values())) if tensors else []
    if len(set(addresses)) == len(addresses):
        return {}
    first_id_by_view: dict[object, int] = {}
    aliases = {}
    for (tensor_id, tensor), address in zip(tensors.items(), addresses, strict=True):
        layout = (tensor.dtype, tensor.shape, tensor.stride())
        view = (address, layout, tensor.is_conj(), tensor.is_neg())
        first_id = first_id_by_view.setdefault(view, tensor_id)
        if first_id != tensor_id:
            aliases[tensor_id] = first_id
    return aliases


class WeightSender:
    """Sends the tensors of one object graph to the replicas.

    A dense leaf on the primary device is *resident*: its copies stay on the devices between steps.
    Any other tensor, such as a sparse or a computed one, is sent at every step.
    """

    def __init__(self, tensors: TensorsById, primary_device: torch.device) -> None:
        self._tensors = tensors
        self._trainable: TensorsById = {}
        self._frozen: TensorsById = {}
        self._always_sent: TensorsById = {}
        for tensor_id, tensor in tensors.items():
            can_be_resident = (
                tensor.device == primary_device
                and tensor.is_leaf
                and memory.are_materialized([without_class(tensor)])
            )
            if not can_be_resident:
                self._always_sent[tensor_id] = tensor
            elif tensor.requires_grad:
                self._trainable[tensor_id] = tensor
            else:
                self._frozen[tensor_id] = tensor
        self._resident = self._trainable | self._frozen
        self._parameter_ids: list[int] = []
        self._subclass_ids: list[int] = []
        for tensor_id, tensor in self._resident.items():
            if type(tensor) is nn.Parameter:
                self._parameter_ids.append(tensor_id)
            elif _is_parameter_subclass(tensor):
                self._subclass_ids.append(tensor_id)
        self._last_step: LastStep | None = None
        self._last_generation = 0  # that of the resident weights after the last step

    def send(self, resident: ResidentWeights, devices: Sequence[torch.device]) -> list[TensorsById]:
        """Return the tensors of a replica on each device but the first."""
        if len(devices) == 1:
            return []
        if is_recorded():
            resident.clear()
            return _send_anew(self._tensors, devices)
        copies_by_replica = self._resident_copies(resident, devices[1:])
        if self._trainable and torch.is_grad_enabled():
            self._attach_to_graph(copies_by_replica, devices)
        self._give_classes(copies_by_replica)
        if self._always_sent:
            sent_by_replica = _send_anew(self._always_sent, devices)
            for copies, sent in zip(copies_by_replica, sent_by_replica, strict=True):
                copies.update(sent)
        return copies_by_replica

    def record_step(
        self,
        copies_by_replica: Sequence[TensorsById],
        resident: ResidentWeights,
        devices: Sequence[torch.device],
    ) -> None:
        """Record what ``send`` has returned, once it is in the replicas, for ``can_overwrite``."""
        if not self._resident or self._subclass_ids or self._always_sent:
            return
        if copies_by_replica and not is_recorded():
            all_copies = [copy for copies in copies_by_replica for copy in copies.values()]
            self._last_step = LastStep(list(self._resident.values()), all_copies, devices)
            self._last_generation = resident.generation

    def forget_step(self) -> None:
        self._last_step = None

    def can_overwrite(self, resident: ResidentWeights, devices: Sequence[torch.device]) -> bool:
        """Return whether this step may run on the very tensors of the last one."""
        if self._last_step is None or self._last_generation != resident.generation:
            return False
        return not is_recorded() and self._last_step.can_be_repeated(devices)

    def overwrite(
        self, copies_by_replica: Sequence[TensorsById], resident: ResidentWeights
    ) -> None:
        """Give the last step's tensors the present values and attributes of the originals."""
        with _making_resident_tensors():
            resident.overwrite(self._resident, copies_by_replica)
        for copies in copies_by_replica:
            for copy in copies.values():
                copy.__dict__.clear()
        self._give_classes(copies_by_replica)

    def _resident_copies(
        self, resident: ResidentWeights, devices: Sequence[torch.device]
    ) -> list[TensorsById]:
        """Return, for each device, a bare copy of each resident tensor."""
        with _making_resident_tensors():
            originals = dict(self._resident)
            for tensor_id in self._subclass_ids:
                originals[tensor_id] = originals[tensor_id].detach()
            # An 8-bit layer holds its weight under two names, and a device is to get it once.
            aliases = _find_aliases({tensor_id: originals[tensor_id] for tensor_id in self._frozen})
            for alias_id in aliases:
                del originals[alias_id]
            copies_by_replica = [dict(copies) for copies in resident.copies_of(originals, devices)]
            for copies in copies_by_replica:
                for alias_id, first_id in aliases.items():
                    copies[alias_id] = copies[first_id].detach()
        return copies_by_replica

    def _attach_to_graph(
        self, copies_by_replica: Sequence[TensorsById], devices: Sequence[torch.device]
    ) -> None:
        """Make the copies of the trainable weights functions of those weights."""
        detached = [list(map(copies.__getitem__, self._trainable)) for copies in copies_by_replica]
        attached = weight_gradients.attach(detached, list(self._trainable.values()), devices)
        for copies, attached_copies in zip(copies_by_replica, attached, strict=True):
            copies.update(zip(self._trainable, attached_copies, strict=True))

    def _give_classes(self, copies_by_replica: Sequence[TensorsById]) -> None:
        """Apply ``with_class_of`` to the copies of the resident tensors.

        Most need only the mark of a parameter, which they get without a call for each.
        """
        ids_with_attributes = [
            tensor_id for tensor_id, tensor in self._resident.items() if tensor.__dict__
        ]
        for copies in copies_by_replica:
            _torch_private.mark_parameters(map(copies.__getitem__, self._parameter_ids))
            for tensor_id in ids_with_attributes:
                copies[tensor_id].__dict__.update(self._resident[tensor_id].__dict__)
            for tensor_id in self._subclass_ids:
                copies[tensor_id] = with_class_of(self._resident[tensor_id], copies[tensor_id])
