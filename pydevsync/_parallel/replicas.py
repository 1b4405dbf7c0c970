"""The replicas of a model. Their Python objects are kept, and each step fills in the tensors."""

import itertools
import operator
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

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
from pydevsync._parallel.copying import ModelCopy
from pydevsync._parallel.object_graph import ObjectGraph
from pydevsync._parallel.resident import ResidentWeights, TensorsById
from pydevsync._parallel.snapshot import GlobalVariable, Snapshot


class Replica:
    """One copy of the model, which can be filled with new tensors for each step.

    Attributes:
        root: The module that is called.
        tensors: Its present tensors, by the ids of the model's.
        is_changed: Whether the last step has changed its Python objects.
    """

    def __init__(
        self, object_graph: ObjectGraph, device: torch.device, tensors: TensorsById
    ) -> None:
        self._model_copy = ModelCopy(object_graph, device, tensors)
        self._snapshot = Snapshot(list(self._model_copy.objects.values()))
        original_ids = {id(tensor): original_id for original_id, tensor in tensors.items()}
        # For each position at which the snapshot holds a tensor, the id of the model's tensor.
        self._original_id_at = {
            position: original_ids[copy_id]
            for position, copy_id in self._snapshot.positions_of(original_ids).items()
        }
        self.root = self._model_copy.root
        self.device = device
        self.tensors = tensors
        self.is_changed = False
        self._versions: dict[int, int] = {}
        self._matmul_states = quantized.matmul_states(self._model_copy.objects.values())
        # This comes last, so that it counts all of the references above.
        self._own_reference_counts = self._reference_counts()

    def __del__(self) -> None:
        """Free the tensors now, unless something still needs them.

        Modules often refer to themselves, and would keep their tensors until a collection.
        """
        if "_own_reference_counts" not in vars(self):  # ``__init__`` has raised
            return
        in_use = self.objects_in_use()
        if not in_use:
            self.release()
        elif all(map(quantized.is_quantization_state, in_use)):
            # A graph needs the scales for its backward pass, but none of the modules.
            for value in self._model_copy.objects.values():
                if isinstance(value, nn.Module):
                    vars(value).clear()

    def _reference_counts(self) -> list[int]:
        return list(map(sys.getrefcount, self._model_copy.objects.values()))

    def objects_in_use(self) -> list[object]:
        """Return the objects that something else holds, as a checkpoint does until its backward."""
        is_held = map(operator.gt, self._reference_counts(), self._own_reference_counts)
        return list(itertools.compress(self._model_copy.objects.values(), is_held))

    @property
    def is_reusable(self) -> bool:
        return self._model_copy.can_refill and not self.is_changed

    def counterpart(self, module: nn.Module) -> Any:
        """Return the replica's copy of a module, or the module itself if it is shared."""
        return self._model_copy.objects.get(id(module), module)

    def refill(self, tensors: TensorsById) -> None:
        """Put other tensors in the places of the present ones."""
        self._model_copy.refill(tensors)
        positions = self._original_id_at.keys()
        self._snapshot.expect(positions, map(tensors.__getitem__, self._original_id_at.values()))
        self.tensors = tensors

    def release(self) -> None:
        """Let go of the tensors, and keep the Python objects."""
        self._model_copy.release()
        self._snapshot.expect(self._original_id_at.keys(), itertools.repeat(None))
        self.tensors = {}
        self._versions = {}

    def record_versions(self, tensor_ids: Sequence[int]) -> None:
        """Record the versions of the copies of these tensors, for ``written_tensors``."""
        self._versions = {
            tensor_id: _torch_private.version_of(self.tensors[tensor_id])
            for tensor_id in tensor_ids
        }

    def written_tensors(self) -> list[Tensor]:
        """Return the tensors that were written in place since their versions were recorded."""
        return [
            self.tensors[tensor_id]
            for tensor_id, version in self._versions.items()
            if _torch_private.version_of(self.tensors[tensor_id]) != version
        ]

    def detect_changes(self) -> None:
        """Set ``is_changed`` after a step."""
        quantized.forget_outliers(self._matmul_states)
        self.is_changed = not self._snapshot.is_current()


class _TensorTraits(NamedTuple):
    """What the replicas depend on in the model's tensors, which their identities do not show."""

    devices: list[torch.device]
    requires_grad: list[bool]


def _traits_of(tensors: Tensors) -> _TensorTraits:
    return _TensorTraits(
        devices=memory.devices(memory.TensorList(tensors)),
        requires_grad=list(map(operator.attrgetter("requires_grad"), tensors)),
    )


def _snapshot_of(object_graph: ObjectGraph) -> Snapshot:
    objects = list(object_graph.objects.values())
    functions = [value for value in objects if isinstance(value, types.FunctionType)]
    global_variables = [
        GlobalVariable(function.__globals__, name)
        for function in functions
        for name in object_graph.globals_to_copy(function)
    ]
    return Snapshot(objects, global_variables)


class Replicas:
    """The replicas of one model, which serve for as long as its Python objects stay as they are.

    The first is the model itself, so that what it writes in ``forward`` is kept. Tensors that are
    not on its device have their copies where they are, and alignment fetches them when needed.

    Args:
        wrapper_devices: The wrapper's devices, for which the model was checked.
    """

    def __init__(
        self, model: nn.Module, primary_device: torch.device, wrapper_devices: list[torch.device]
    ) -> None:
        object_graph = ObjectGraph(model, primary_device)
        self.model = model
        self.primary_device = primary_device
        self.wrapper_devices = wrapper_devices
        self.object_graph = object_graph
        self._tensors = list(object_graph.tensors.values())
        self._traits = _traits_of(self._tensors)
        self._weight_sender = weights.WeightSender(object_graph.tensors, primary_device)
        self._snapshot = _snapshot_of(object_graph)
        self._matmul_states = quantized.matmul_states(object_graph.objects.values())
        self._by_position: dict[int, Replica] = {}  # among the devices, where 0 is the model's
        self._filled_positions: list[int] = []

        modules = object_graph.modules
        self.has_off_device_tensors = any(
            tensor.device != primary_device and tensor.dim() > 0 for tensor in self._tensors
        )
        self.is_recurrent = any(isinstance(module, nn.RNNBase) for module in modules)
        self.is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in modules)
        self.training_module_count = sum(
            1 for module in modules if getattr(module, "training", False)
        )
        self.batch_norms = BatchNorms(modules)
        # The buffers and bare tensors, in which a write in place may be a lost write.
        self._watched_tensor_ids = [
            tensor_id
            for tensor_id, tensor in object_graph.tensors.items()
            if not isinstance(tensor, nn.Parameter) and tensor_id not in self.batch_norms.buffer_ids
        ]

    @property
    def copies(self) -> list[Replica]:
        """The replicas of this step, without the model itself."""
        return [self._by_position[position] for position in self._filled_positions]

    def synchronized_layers(self) -> list[list[nn.SyncBatchNorm]]:
        """Return the model's SyncBatchNorm layers and then each replica's, if there are any."""
        layers = self.batch_norms.synchronized()
        if not layers:
            return []
        layers_of_copies = [list(map(replica.counterpart, layers)) for replica in self.copies]
        return [layers, *layers_of_copies]

    def is_current(self, model: nn.Module) -> bool:
        """Return whether these are replicas of the model as it is now, but for tensors' values."""
        if model is not self.model:
            return False
        quantized.forget_outliers(self._matmul_states)
        return self._snapshot.is_current() and _traits_of(self._tensors) == self._traits

    def detect_changes(self) -> None:
        """Find out which replicas the step has changed."""
        quantized.forget_outliers(self._matmul_states)
        for replica in self.copies:
            replica.detect_changes()

    def release(self) -> None:
        """Let go of the last step's tensors, and of any replica that the step has changed."""
        self._weight_sender.forget_step()
        for position in self._filled_positions:
            if self._by_position[position].is_reusable:
                self._by_position[position].release()
            else:
                del self._by_position[position]
        self._filled_positions = []

    def release_if_unused(self) -> None:
        """Release the tensors, unless a checkpoint may yet run one of the replicas again."""
        if not any(replica.objects_in_use() for replica in self.copies):
            self.release()

    def fill(self, devices: Sequence[torch.device], resident: ResidentWeights) -> list[nn.Module]:
        """Return the model, and a replica with its present tensors for each further device."""
        sender = self._weight_sender
        are_reusable = all(replica.is_reusable for replica in self.copies)
        if are_reusable and sender.can_overwrite(resident, devices):
            sender.overwrite(self._tensors_by_replica(), resident)
        else:
            self._refill(devices, resident)
            sender.record_step(self._tensors_by_replica(), resident, devices)
        for replica in self.copies:
            replica.record_versions(self._watched_tensor_ids)
        return [self.model, *(replica.root for replica in self.copies)]

    def _tensors_by_replica(self) -> list[TensorsById]:
        return [replica.tensors for replica in self.copies]

    def _refill(self, devices: Sequence[torch.device], resident: ResidentWeights) -> None:
        """Give new tensors to a replica on each further device, and build any that is missing."""
        # A replica that this step does not refill is dropped and not released, since an earlier
        # step's checkpoint may yet need its tensors.
        self._by_position = {
            position: replica
            for position, replica in self._by_position.items()
            if position < len(devices) and replica.device == devices[position]
        }
        self._filled_positions = [
            position for position in self._filled_positions if position in self._by_position
        ]
        self.release()

        for position, tensors in enumerate(self._weight_sender.send(resident, devices), start=1):
            if position in self._by_position:
                self._by_position[position].refill(tensors)
            else:
                self._by_position[position] = Replica(self.object_graph, devices[position], tensors)
            self._filled_positions.append(position)


def _detach(tensor: Tensor) -> Tensor:
    """Detach a tensor. A quantized weight keeps its class and its attributes."""
    if quantized.is_quantized_weight(tensor):
        return weights.with_class_of(tensor, tensor.detach())
    return tensor.detach()


def _move_all(tensors: Tensors, device: torch.device) -> Tensors:
    """Move the tensors. A quantized weight becomes a new object, for attributes of its own."""
    sources = [
        weights.without_class(tensor) if quantized.is_quantized_weight(tensor) else tensor
        for tensor in tensors
    ]
    return [
        weights.with_class_of(tensor, moved) if quantized.is_quantized_weight(tensor) else moved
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
    object_graph = ObjectGraph(network, source)
    tensors = list(object_graph.tensors.values())
    if detach:
        tensors = [_detach(tensor) for tensor in tensors]

    def stays_on_cpu(tensor: Tensor) -> bool:
        """Return whether it is a number that is kept on the CPU, where it serves any device."""
        return tensor.is_cpu and tensor.dim() == 0 and source != CPU

    moved = iter(_move_all([tensor for tensor in tensors if not stays_on_cpu(tensor)], targets[0]))
    tensors_by_replica = [[tensor if stays_on_cpu(tensor) else next(moved) for tensor in tensors]]
    further_targets = [
        [CPU if stays_on_cpu(tensor) else device for tensor in tensors] for device in targets[1:]
    ]
    tensors_by_replica += weights.send_all(tensors, further_targets)

    replicas = []
    for device, copies in zip(targets, tensors_by_replica, strict=True):
        copies_by_id = dict(zip(object_graph.tensors, copies, strict=True))
        replicas.append(ModelCopy(object_graph, device, copies_by_id).root)
    return replicas
