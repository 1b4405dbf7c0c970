"""Replicas of a model. Their structure is kept, and each step fills in the tensors."""

import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._backends import CPU, memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.operands import resolve_devices
from pydevsync._devices import DeviceLike
from pydevsync._migration import migrate_tensors
from pydevsync._parallel import placement, quantized, weights
from pydevsync._parallel.batch_norms import BatchNorms
from pydevsync._parallel.copying import Copy
from pydevsync._parallel.resident import ResidentWeights
from pydevsync._parallel.snapshot import Snapshot
from pydevsync._parallel.survey import ObjectGraph


def _traits(tensors: Tensors) -> list[object]:
    requires_grad = list(map(operator.attrgetter("requires_grad"), tensors))
    return [memory.devices(memory.TensorList(tensors)), requires_grad]


class Replica:
    """One copy of the model, which can be filled with new tensors for each step."""

    def __init__(
        self, survey: ObjectGraph, device: torch.device, tensors: dict[int, Tensor]
    ) -> None:
        self._copy = Copy(survey, device, tensors)
        self._snapshot = Snapshot(list(self._copy.made.values()))
        keys = {id(tensor): key for key, tensor in tensors.items()}
        positions = self._snapshot.positions_of(keys)
        self._key_at = {position: keys[tensor_id] for position, tensor_id in positions.items()}
        self.root = self._copy.root
        self.device = device
        self.tensors = tensors  # by the id of the model's tensor
        self.versions: dict[int, int] = {}  # of those that are no parameters, when they were sent
        self.is_changed = False  # by the last step
        self._matmul_states = quantized.matmul_states(self._copy.made.values())
        self._own_references = self._references()

    def __del__(self) -> None:
        """Modules often refer to themselves, and would keep their tensors until a collection."""
        if "_own_references" not in vars(self):
            return
        held = self.parts_in_use()
        if not held:
            self.release()
        elif all(map(quantized.is_state, held)):
            # A graph needs the scales for its backward pass, but none of the modules.
            for part in self._copy.made.values():
                if isinstance(part, nn.Module):
                    vars(part).clear()

    def _references(self) -> list[int]:
        return list(map(sys.getrefcount, self._copy.made.values()))

    def parts_in_use(self) -> list[object]:
        """Return the parts that something else holds, as a checkpoint does until its backward."""
        is_held = map(operator.gt, self._references(), self._own_references)
        return list(itertools.compress(self._copy.made.values(), is_held))

    @property
    def is_reusable(self) -> bool:
        return self._copy.refillable and not self.is_changed

    def counterpart(self, module: nn.Module) -> Any:
        """Return the replica's copy of a module, or the module itself if it is shared."""
        return self._copy.made.get(id(module), module)

    def refill(self, tensors: dict[int, Tensor]) -> None:
        self._copy.refill(tensors)
        self._snapshot.expect(self._key_at, map(tensors.__getitem__, self._key_at.values()))
        self.tensors = tensors

    def release(self) -> None:
        self._copy.release()
        self._snapshot.expect(self._key_at, itertools.repeat(None))
        self.tensors = {}
        self.versions = {}

    def note_versions(self, keys: Sequence[int]) -> None:
        self.versions = {key: _torch_private.version_of(self.tensors[key]) for key in keys}

    def note_changes(self) -> None:
        quantized.forget_outliers(self._matmul_states)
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
        survey = ObjectGraph(model, primary_device)
        self.survey = survey
        self._tensors = list(survey.tensors.values())
        self._traits = _traits(self._tensors)
        self._weights = weights.Weights(survey.tensors, primary_device)
        global_variables = [
            (value.__globals__, name)
            for value in survey.objects.values()
            for name in survey.globals_of(value)
        ]
        self._snapshot = Snapshot(list(survey.objects.values()), global_variables)
        self._matmul_states = quantized.matmul_states(survey.objects.values())
        self._kept: dict[int, Replica] = {}  # by position among the devices
        self._filled: list[int] = []

        self.has_off_device_tensors = any(
            tensor.device != primary_device and tensor.dim() > 0 for tensor in self._tensors
        )
        self.is_recurrent = any(isinstance(module, nn.RNNBase) for module in survey.modules)
        self.is_scripted = any(isinstance(m, torch.jit.ScriptModule) for m in survey.modules)
        self.modules_in_training = sum(getattr(m, "training", False) for m in survey.modules)
        self.batch_norms = BatchNorms(survey.modules)
        self._watched = [
            key
            for key, tensor in survey.tensors.items()
            if not isinstance(tensor, nn.Parameter) and key not in self.batch_norms.buffer_ids
        ]

    @property
    def copies(self) -> list[Replica]:
        """The replicas of this step, without the model itself."""
        return [self._kept[index] for index in self._filled]

    def synchronized_layers(self) -> list[list[nn.SyncBatchNorm]]:
        """Return the model's SyncBatchNorm layers and then each replica's, if there are any."""
        layers = self.batch_norms.synchronized()
        if not layers:
            return []
        return [layers, *(list(map(replica.counterpart, layers)) for replica in self.copies)]

    def is_current(self, model: nn.Module) -> bool:
        if model is not self.survey.root:
            return False
        quantized.forget_outliers(self._matmul_states)
        return self._snapshot.is_current() and _traits(self._tensors) == self._traits

    def note_changes(self) -> None:
        """Find out which replicas the step has changed."""
        quantized.forget_outliers(self._matmul_states)
        for replica in self.copies:
            replica.note_changes()

    def release(self) -> None:
        """Let go of the last step's tensors, and of any replica that the step has changed."""
        self._weights.forget()
        for index in self._filled:
            if self._kept[index].is_reusable:
                self._kept[index].release()
            else:
                del self._kept[index]
        self._filled = []

    def release_if_unused(self) -> None:
        """Release the tensors, unless a checkpoint may yet run one of the replicas again."""
        if not any(replica.parts_in_use() for replica in self.copies):
            self.release()

    def fill(self, devices: Sequence[torch.device], resident: ResidentWeights) -> list[nn.Module]:
        """Return the model, and a replica with its present tensors for each further device."""
        is_intact = all(replica.is_reusable for replica in self.copies)
        if not (is_intact and self._weights.refresh(self._copied_tensors(), resident, devices)):
            self._refill(devices, resident)
            self._weights.remember(self._copied_tensors(), resident, devices)
        for replica in self.copies:
            replica.note_versions(self._watched)
        return [self.survey.root, *(replica.root for replica in self.copies)]

    def _copied_tensors(self) -> list[dict[int, Tensor]]:
        return [replica.tensors for replica in self.copies]

    def _refill(self, devices: Sequence[torch.device], resident: ResidentWeights) -> None:
        # One that this step does not refill may yet be needed by an earlier step's checkpoint.
        self._kept = {
            index: replica
            for index, replica in self._kept.items()
            if index < len(devices) and replica.device == devices[index]
        }
        self._filled = [index for index in self._filled if index in self._kept]
        self.release()

        for index, tensors in enumerate(self._weights.send(resident, devices), start=1):
            if index in self._kept:
                self._kept[index].refill(tensors)
            else:
                self._kept[index] = Replica(self.survey, devices[index], tensors)
            self._filled.append(index)


def _detached(tensor: Tensor) -> Tensor:
    if quantized.is_quantized_weight(tensor):
        return weights.posing_as(tensor, tensor.detach())
    return tensor.detach()


def _first_copies(tensors: Tensors, device: torch.device) -> Tensors:
    """Move the tensors. A quantized weight becomes a new object, for attributes of its own."""
    sources = [
        weights.without_class(tensor) if quantized.is_quantized_weight(tensor) else tensor
        for tensor in tensors
    ]
    return [
        weights.posing_as(tensor, moved) if quantized.is_quantized_weight(tensor) else moved
        for tensor, moved in zip(tensors, migrate_tensors(sources, device), strict=True)
    ]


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
    survey = ObjectGraph(network, source)
    tensors = list(survey.tensors.values())
    if detach:
        tensors = [_detached(tensor) for tensor in tensors]

    def stays(tensor: Tensor) -> bool:
        """A number on the CPU serves any device."""
        return tensor.is_cpu and tensor.dim() == 0 and source != CPU

    moved = iter(_first_copies([tensor for tensor in tensors if not stays(tensor)], targets[0]))
    first = [tensor if stays(tensor) else next(moved) for tensor in tensors]
    others = weights.send_all(
        tensors,
        [[CPU if stays(tensor) else device for tensor in tensors] for device in targets[1:]],
    )
    return [
        Copy(survey, device, dict(zip(survey.tensors, sent, strict=True))).root
        for device, sent in zip(targets, [first, *others], strict=True)
    ]
