"""Replicas of a model. Their structure is kept between steps, and their tensors are sent anew."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._align.calls import can_move
from pydevsync._backends import CPU, memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.exchange import copy_apart
from pydevsync._collectives.operands import resolve_devices
from pydevsync._collectives.plan import Places, Plan
from pydevsync._devices import DeviceLike, resolve_device
from pydevsync._migration import migrate_tensors
from pydevsync._parallel.copying import HOOK_DEVICE, Copy
from pydevsync._parallel.survey import Snapshot, Survey

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def named_state(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def hook_device(module: nn.Module) -> torch.device | None:
    """Where a device map has told this module to run."""
    device = getattr(vars(module).get("_hf_hook"), HOOK_DEVICE, None)
    return None if device is None else resolve_device(device, "pydevsync", HOOK_DEVICE)


def check_copyable(model: nn.Module, home: torch.device, who: str) -> None:
    state = named_state(model)
    for name, tensor in state:
        if nn.parameter.is_lazy(tensor):
            raise RuntimeError(f"{who}: {name} is not initialised. Run the bare model once first.")
        if tensor.is_quantized or not can_move(tensor):
            raise RuntimeError(
                f"{who}: {name} is quantized or distributed (a {type(tensor).__name__}), and "
                "cannot be copied. Load it in each of several processes, with pydevsync.launch."
            )
    places = {tensor.device for _, tensor in state}
    mapped = {device for module in model.modules() if (device := hook_device(module))}
    if len(places | mapped) > 1 or torch.device("meta") in places:
        raise RuntimeError(
            f"{who}: the model is split over {', '.join(sorted(map(str, places | mapped)))}, by a "
            "device map or by hand, so it cannot be replicated. Call the model itself (.module), "
            f'or load it without a device map and move all of it with .to("{home}").'
        )
    if places - {home}:
        raise RuntimeError(
            f"{who}: module must have its parameters and buffers on {home} (device_ids[0]), but "
            f'{state[0][0]} is on {state[0][1].device}. Move it with .to("{home}").'
        )


def batch_norms_in_training(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return [
        module
        for module in modules
        if isinstance(module, _BATCH_NORMS) and (module.training or not module.track_running_stats)
    ]


def _send(tensors: Tensors, targets: Places) -> Sequence[Tensors]:
    """Copies that pass for the originals. All of them are one autograd node."""
    if not targets:
        return []
    tensors = memory.Row(tensors)
    rows = copy_apart(tensors, Plan([memory.devices(tensors)], targets))
    for index, tensor in enumerate(tensors):
        for row in rows if vars(tensor) else ():
            vars(row[index]).update(vars(tensor))
        for row in rows if type(tensor) is nn.Parameter else ():
            _torch_private.mark_parameter(row[index])
    return rows


def _traits(tensors: Tensors) -> list[Any]:
    return list(map(operator.attrgetter("device", "requires_grad"), tensors))


class Replicas:
    """Those of one model as it is now.

    The first is the model itself, so that what it writes in ``forward`` is kept. Tensors that are
    not on its device have their copies where they are, and alignment fetches them when needed.
    """

    def __init__(self, model: nn.Module, home: torch.device) -> None:
        check_copyable(model, home, "DataParallel")
        self.survey = survey = Survey(model, home)
        self._tensors = list(survey.tensors.values())
        self._traits = _traits(self._tensors)
        self.has_strays = any(t.device != home and t.dim() for t in self._tensors)
        self._is_new = True
        functions = [
            (f.__globals__, name) for f in survey.objects.values() for name in survey.globals_of(f)
        ]
        self._snapshot = Snapshot(list(survey.objects.values()), functions)
        self._copies: dict[int, tuple[Copy, Snapshot]] = {}
        self._filled: list[int] = []
        self.batch_norms = batch_norms_in_training(survey.modules)
        self.is_recurrent = any(isinstance(module, nn.RNNBase) for module in survey.modules)
        self.is_scripted = any(isinstance(m, torch.jit.ScriptModule) for m in survey.modules)
        normalised = {id(buffer) for module in self.batch_norms for buffer in module.buffers()}
        self._constants = [
            index
            for index, tensor in enumerate(self._tensors)
            if not isinstance(tensor, nn.Parameter) and id(tensor) not in normalised
        ]
        self._versions: list[tuple[Tensor, int]] = []

    def is_current(self, model: nn.Module, home: torch.device) -> bool:
        same = model is self.survey.root and home == self.survey.home
        return same and self._snapshot.is_current() and _traits(self._tensors) == self._traits

    def release(self) -> None:
        """Let go of the last step's tensors, and of any replica that the step has changed."""
        self._versions = []
        for index in self._filled:
            copy, snapshot = self._copies[index]
            if not (copy.refillable and snapshot.is_current()):
                del self._copies[index]
                continue
            for assign, _ in copy.slots:
                assign(None)
            snapshot.forget()
        self._filled = []

    def fill(self, devices: Sequence[torch.device]) -> list[nn.Module]:
        # One that this step does not refill may yet be needed by an earlier step's checkpoint.
        self._copies = {i: copy for i, copy in self._copies.items() if i < len(devices)}
        self._filled = [index for index in self._filled if index in self._copies]
        self.release()
        home, sources = devices[0], memory.devices(self._tensors)
        rows = _send(
            self._tensors, [[to if at == home else at for at in sources] for to in devices[1:]]
        )
        replicas = [self.survey.root]
        for index, (device, row) in enumerate(zip(devices[1:], rows, strict=True), 1):
            tensors = dict(zip(self.survey.tensors, row, strict=True))
            if index in self._copies:
                copy, snapshot = self._copies[index]
                for assign, key in copy.slots:
                    assign(tensors[key])
                snapshot.retake()
            else:
                copy = Copy(self.survey, device, tensors)
                self._copies[index] = copy, Snapshot(list(copy.made.values()))
            self._filled.append(index)
            replicas.append(copy.root)
        sent = [row[index] for row in rows[-1:] for index in self._constants]
        self._versions = [(tensor, _torch_private.version_of(tensor)) for tensor in sent]
        return replicas

    def lost_a_write(self) -> bool:
        """Whether the step wrote a buffer, or left a scalar such as a loss in an attribute."""
        if any(_torch_private.version_of(t) != version for t, version in self._versions):
            return True
        # A model that assigns in forward is surveyed anew at each step, so once is enough.
        is_new, self._is_new = self._is_new, False
        for module in self.survey.modules if is_new and self._filled else ():
            scalars = [v for v in vars(module).values() if isinstance(v, Tensor) and not v.dim()]
            if any(id(t) not in self.survey.tensors for t in (*module.buffers(False), *scalars)):
                return True
        return False


def replicate(network: nn.Module, devices: Sequence[DeviceLike], detach: bool = False) -> list[Any]:
    """A faithful copy of ``network`` on each device, for one step.

    However a module reaches its state, each replica reaches its own. Gradients reach the original,
    unless ``detach``. The first replica shares the tensors that are on its device already.
    """
    if not devices:
        return []
    places = resolve_devices(devices, "replicate")
    home = next((tensor.device for _, tensor in named_state(network)), places[0])
    check_copyable(network, home, "replicate")
    survey = Survey(network, home)
    tensors = [tensor.detach() if detach else tensor for tensor in survey.tensors.values()]
    # A number on the CPU serves any device.
    numbers = [t.is_cpu and not t.dim() and home != CPU for t in tensors]
    moved = iter(
        migrate_tensors([t for t, n in zip(tensors, numbers, strict=True) if not n], places[0])
    )
    first = [t if number else next(moved) for t, number in zip(tensors, numbers, strict=True)]
    others = _send(tensors, [[CPU if number else to for number in numbers] for to in places[1:]])
    return [
        Copy(survey, device, dict(zip(survey.tensors, row, strict=True))).root
        for device, row in zip(places, [first, *others], strict=True)
    ]
