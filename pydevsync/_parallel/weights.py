"""Gives each replica a tensor for every one of the model's, which passes for the original."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._backends import is_capturing, memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.exchange import copy_apart
from pydevsync._collectives.plan import Devices, Plan
from pydevsync._parallel import weight_gradients
from pydevsync._parallel.resident import ById, ResidentWeights
from pydevsync._parallel.reuse import LastStep


def _is_parameter_subclass(tensor: Tensor) -> bool:
    """Return whether it is plain memory under a class of its own, as a quantized weight is."""
    if type(tensor) is nn.Parameter or not issubclass(type(tensor), nn.Parameter):
        return False
    return tensor.layout is torch.strided and not _torch_private.has_own_dispatch(tensor)


def without_class(tensor: Tensor) -> Tensor:
    """Return a tensor that is safe to copy. The ``to`` of a quantized weight moves its scales."""
    return tensor.as_subclass(Tensor) if _is_parameter_subclass(tensor) else tensor


def posing_as(original: Tensor, copy: Tensor) -> Tensor:
    """Return the copy with the original's class, or the mark of a parameter, and its attributes."""
    if _is_parameter_subclass(original):
        copy = copy.as_subclass(type(original))
    elif type(original) is nn.Parameter and type(copy) is not nn.Parameter:
        _torch_private.mark_parameters([copy])
    if vars(original):
        vars(copy).update(vars(original))
    return copy


def send_all(tensors: Tensors, targets: Devices) -> list[list[Tensor]]:
    """Return new copies that pass for the originals. The leaves share one autograd node."""
    if not targets:
        return []
    sources = memory.TensorList(map(without_class, tensors))
    copies = copy_apart(sources, Plan([memory.devices(sources)], targets))
    return [list(map(posing_as, tensors, sent)) for sent in copies]


@contextlib.contextmanager
def _making_lasting_tensors() -> Iterator[None]:
    """Turn off grad mode, and inference mode too, whose tensors a training step could not use."""
    with torch.inference_mode(False), torch.no_grad(), _torch_private.without_function_modes():
        yield


def _is_recorded() -> bool:
    """A tracer must see every copy, and neither it nor a capture lets the host read."""
    return _torch_private.is_traced() or is_capturing()


def _find_aliases(tensors: ById) -> dict[int, int]:
    """Map the id of each tensor that is an earlier one's ``.data`` to the id of that one."""
    addresses = memory.addresses(list(tensors.values())) if tensors else []
    if len(set(addresses)) == len(addresses):
        return {}
    firsts: dict[object, int] = {}
    aliases = {}
    for (key, tensor), address in zip(tensors.items(), addresses, strict=True):
        view = address, tensor.dtype, tensor.shape, tensor.stride()
        first = firsts.setdefault((*view, tensor.is_conj(), tensor.is_neg()), key)
        if first != key:
            aliases[key] = first
    return aliases


class Weights:
    """The tensors of one survey of a model, sorted by how they reach the replicas."""

    def __init__(self, tensors: ById, primary_device: torch.device) -> None:
        self._tensors = tensors
        self._trainable: ById = {}
        self._frozen: ById = {}
        self._always_sent: ById = {}
        for key, tensor in tensors.items():
            is_in_place = tensor.device == primary_device and tensor.is_leaf
            if not (is_in_place and memory.are_materialized([without_class(tensor)])):
                self._always_sent[key] = tensor
            elif tensor.requires_grad:
                self._trainable[key] = tensor
            else:
                self._frozen[key] = tensor
        self._resident = self._trainable | self._frozen
        self._subclassed = [key for key, t in self._resident.items() if _is_parameter_subclass(t)]
        self._parameters = [key for key, t in self._resident.items() if type(t) is nn.Parameter]
        self._last_step: LastStep | None = None
        self._generation = 0  # that of the resident weights after the last step

    def remember(
        self, replicas: Sequence[ById], resident: ResidentWeights, devices: Sequence[torch.device]
    ) -> None:
        """Record what ``send`` has returned, once it is in the replicas, for ``refresh``."""
        is_dense = bool(self._resident) and not (self._subclassed or self._always_sent)
        if is_dense and replicas and not _is_recorded():
            copies = [tensor for tensors in replicas for tensor in tensors.values()]
            self._last_step = LastStep(list(self._resident.values()), copies, devices)
            self._generation = resident.generation

    def forget(self) -> None:
        self._last_step = None

    def refresh(
        self, replicas: Sequence[ById], resident: ResidentWeights, devices: Sequence[torch.device]
    ) -> bool:
        """Bring the last step's tensors up to date if they can be used again, and say whether."""
        if self._last_step is None or self._generation != resident.generation or _is_recorded():
            return False
        if not self._last_step.can_be_repeated(devices):
            return False
        with _making_lasting_tensors():
            resident.overwrite(self._resident, replicas)
        for tensors in replicas:
            for tensor in tensors.values():
                tensor.__dict__.clear()
        self._pose(replicas)
        return True

    def send(self, resident: ResidentWeights, devices: Sequence[torch.device]) -> list[ById]:
        """Return the tensors of a replica on each device but the first, by the originals' ids."""
        if len(devices) == 1:
            return []
        if _is_recorded():
            resident.clear()
            return _send_anew(self._tensors, devices)
        replicas = self._resident_copies(resident, devices[1:])
        if self._trainable and torch.is_grad_enabled():
            copies = [list(map(tensors.__getitem__, self._trainable)) for tensors in replicas]
            attached = weight_gradients.attach(copies, list(self._trainable.values()), devices)
            for tensors, outputs in zip(replicas, attached, strict=True):
                tensors.update(zip(self._trainable, outputs, strict=True))
        self._pose(replicas)
        if self._always_sent:
            for tensors, sent in zip(replicas, _send_anew(self._always_sent, devices), strict=True):
                tensors.update(sent)
        return replicas

    def _pose(self, replicas: Sequence[ById]) -> None:
        """Do as ``posing_as`` for all the copies, most of which need only a parameter's mark."""
        with_attributes = [key for key, tensor in self._resident.items() if tensor.__dict__]
        for tensors in replicas:
            _torch_private.mark_parameters(map(tensors.__getitem__, self._parameters))
            for key in with_attributes:
                tensors[key].__dict__.update(self._resident[key].__dict__)
            for key in self._subclassed:
                tensors[key] = posing_as(self._resident[key], tensors[key])

    def _resident_copies(
        self, resident: ResidentWeights, devices: Sequence[torch.device]
    ) -> list[ById]:
        with _making_lasting_tensors():
            originals = dict(self._resident)
            for key in self._subclassed:
                originals[key] = originals[key].detach()
            # An 8-bit layer holds its weight under two names, and a device is to get it once.
            aliases = _find_aliases({key: originals[key] for key in self._frozen})
            for key in aliases:
                del originals[key]
            replicas = list(map(dict, resident.copies_of(originals, devices)))
            for tensors in replicas:
                for key, first in aliases.items():
                    tensors[key] = tensors[first].detach()
        return replicas


def _send_anew(tensors: ById, devices: Sequence[torch.device]) -> list[ById]:
    """Copy the tensors for each further device. One that is not on the first stays where it is."""
    originals = list(tensors.values())
    sources = memory.devices(originals)
    primary_device, *others = devices
    targets = [
        [device if source == primary_device else source for source in sources] for device in others
    ]
    return [dict(zip(tensors, sent, strict=True)) for sent in send_all(originals, targets)]
