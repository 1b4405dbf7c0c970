"""Replicas of a model. Their structure is kept between steps, and their tensors are sent anew."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._backends import CPU, memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.exchange import copy_apart
from pydevsync._collectives.operands import resolve_devices
from pydevsync._collectives.plan import Places, Plan
from pydevsync._devices import DeviceLike
from pydevsync._migration import migrate_tensors
from pydevsync._parallel import placement
from pydevsync._parallel.copying import Copy
from pydevsync._parallel.snapshot import Snapshot
from pydevsync._parallel.survey import Survey

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def batch_norms_in_training(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return [
        module
        for module in modules
        if isinstance(module, _BATCH_NORMS) and (module.training or not module.track_running_stats)
    ]


def _send(tensors: Tensors, targets: Places) -> Sequence[Tensors]:
    """Return copies that pass for the originals. All of them are one autograd node."""
    if not targets:
        return []
    tensors = memory.Row(tensors)
    copies = copy_apart(tensors, Plan([memory.devices(tensors)], targets))
    for index, tensor in enumerate(tensors):
        if vars(tensor):
            for sent in copies:
                vars(sent[index]).update(vars(tensor))
        if type(tensor) is nn.Parameter:
            for sent in copies:
                _torch_private.mark_parameter(sent[index])
    return copies


def _traits(tensors: Tensors) -> list[object]:
    return list(map(operator.attrgetter("device", "requires_grad"), tensors))


class Replica:
    """One copy of the model, which can be filled with new tensors for each step."""

    def __init__(self, survey: Survey, device: torch.device, tensors: dict[int, Tensor]) -> None:
        self._copy = Copy(survey, device, tensors)
        self._snapshot = Snapshot(list(self._copy.made.values()))
        self.root = self._copy.root
        self.device = device
        self.tensors = tensors  # by the id of the model's tensor
        self.versions: dict[int, int] = {}  # of those that are no parameters, when they were sent
        self.is_changed = False  # by the last step

    @property
    def is_reusable(self) -> bool:
        return self._copy.refillable and not self.is_changed

    def refill(self, tensors: dict[int, Tensor]) -> None:
        for assign, key in self._copy.slots:
            assign(tensors[key])
        self._snapshot.retake()
        self.tensors = tensors

    def release(self) -> None:
        for assign, _ in self._copy.slots:
            assign(None)
        self._snapshot.forget()
        self.tensors = {}
        self.versions = {}

    def note_changes(self) -> None:
        self.is_changed = not self._snapshot.is_current()

    def written_tensors(self) -> list[Tensor]:
        """Return the buffers and bare tensors that were written in place since they were sent."""
        return [
            self.tensors[key]
            for key, version in self.versions.items()
            if _torch_private.version_of(self.tensors[key]) != version
        ]


class Replicas:
    """The replicas of one model, as it is now.

    The first is the model itself, so that what it writes in ``forward`` is kept. Tensors that are
    not on its device have their copies where they are, and alignment fetches them when needed.
    """

    def __init__(
        self, model: nn.Module, primary_device: torch.device, named_devices: list[torch.device]
    ) -> None:
        self.named_devices = named_devices  # the wrapper's, for which the model was checked
        survey = Survey(model, primary_device)
        self.survey = survey
        self._tensors = list(survey.tensors.values())
        self._traits = _traits(self._tensors)
        global_variables = [
            (value.__globals__, name)
            for value in survey.objects.values()
            for name in survey.globals_of(value)
        ]
        self._snapshot = Snapshot(list(survey.objects.values()), global_variables)
        self._kept: dict[int, Replica] = {}  # by position among the devices
        self._filled: list[int] = []

        self.has_off_device_tensors = any(
            tensor.device != primary_device and tensor.dim() > 0 for tensor in self._tensors
        )
        self.is_recurrent = any(isinstance(module, nn.RNNBase) for module in survey.modules)
        self.is_scripted = any(isinstance(m, torch.jit.ScriptModule) for m in survey.modules)
        self.modules_in_training = sum(getattr(m, "training", False) for m in survey.modules)
        self.batch_norms = batch_norms_in_training(survey.modules)
        statistics = {id(buffer) for module in self.batch_norms for buffer in module.buffers()}
        self._watched = [
            key
            for key, tensor in survey.tensors.items()
            if not isinstance(tensor, nn.Parameter) and key not in statistics
        ]

    @property
    def copies(self) -> list[Replica]:
        """The replicas of this step, without the model itself."""
        return [self._kept[index] for index in self._filled]

    def is_current(self, model: nn.Module) -> bool:
        if model is not self.survey.root:
            return False
        return self._snapshot.is_current() and _traits(self._tensors) == self._traits

    def release(self) -> None:
        """Let go of the last step's tensors, and of any replica that the step has changed."""
        for index in self._filled:
            if self._kept[index].is_reusable:
                self._kept[index].release()
            else:
                del self._kept[index]
        self._filled = []

    def fill(self, devices: Sequence[torch.device]) -> list[nn.Module]:
        """Return the model, and a replica with its present tensors for each further device."""
        # One that this step does not refill may yet be needed by an earlier step's checkpoint.
        self._kept = {
            index: replica
            for index, replica in self._kept.items()
            if index < len(devices) and replica.device == devices[index]
        }
        self._filled = [index for index in self._filled if index in self._kept]
        self.release()

        sources = memory.devices(self._tensors)
        primary_device = devices[0]
        targets = [
            [device if source == primary_device else source for source in sources]
            for device in devices[1:]
        ]
        for index, sent in enumerate(_send(self._tensors, targets), start=1):
            tensors = dict(zip(self.survey.tensors, sent, strict=True))
            if index in self._kept:
                self._kept[index].refill(tensors)
            else:
                self._kept[index] = Replica(self.survey, devices[index], tensors)
            versions = {key: _torch_private.version_of(tensors[key]) for key in self._watched}
            self._kept[index].versions = versions
            self._filled.append(index)
        return [self.survey.root, *(replica.root for replica in self.copies)]


def replicate(network: nn.Module, devices: Sequence[DeviceLike], detach: bool = False) -> list[Any]:
    """Return a faithful copy of ``network`` on each device, for one step.

    However a module reaches its state, each replica reaches its own. Gradients reach the original,
    unless ``detach``. The first replica shares the tensors that are on its device already.
    """
    if not devices:
        return []
    targets = resolve_devices(devices, "replicate")
    source = next((tensor.device for _, tensor in placement.named_state(network)), targets[0])
    placement.check_copyable(network, "replicate")
    placement.check_on_device(network, source, "replicate")
    survey = Survey(network, source)
    tensors = [tensor.detach() if detach else tensor for tensor in survey.tensors.values()]

    def stays(tensor: Tensor) -> bool:
        """A number on the CPU serves any device."""
        return tensor.is_cpu and tensor.dim() == 0 and source != CPU

    moved = iter(migrate_tensors([tensor for tensor in tensors if not stays(tensor)], targets[0]))
    first = [tensor if stays(tensor) else next(moved) for tensor in tensors]
    others = _send(
        tensors,
        [[CPU if stays(tensor) else device for tensor in tensors] for device in targets[1:]],
    )
    return [
        Copy(survey, device, dict(zip(survey.tensors, sent, strict=True))).root
        for device, sent in zip(targets, [first, *others], strict=True)
    ]
