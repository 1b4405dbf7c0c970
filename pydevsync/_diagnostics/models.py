"""Where a model's layers are, and what is wrong with that."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from pydevsync import _torch_private, _tree
from pydevsync._parallel.placement import hook_device, named_state
from pydevsync._pipeline import stages
from pydevsync._pipeline.enabling import pipeline_of

_TorchDataParallel = nn.DataParallel  # before install() can replace it
_REGISTRIES = (
    _torch_private.MODULE_PARAMETERS,
    _torch_private.MODULE_BUFFERS,
    _torch_private.MODULE_CHILDREN,
)


@dataclasses.dataclass(frozen=True)
class Finding:
    code: str
    cause: str
    fix: str


@dataclasses.dataclass(frozen=True)
class Placement:
    """The largest layers that lie wholly on one device, and the bytes that it holds."""

    layers: list[str]
    bytes: int


def some_of(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _own_state(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _places(module: nn.Module) -> set[str]:
    return {str(tensor.device) for _, tensor in named_state(module)}


def _path(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _layers(module: nn.Module, name: str) -> Iterator[tuple[str, str]]:
    if len(places := _places(module)) <= 1:
        yield from ((name or type(module).__name__, place) for place in places)
        return
    yield from ((_path(name, key), str(tensor.device)) for key, tensor in _own_state(module))
    for key, child in module.named_children():
        yield from _layers(child, _path(name, key))


def placements(model: nn.Module) -> dict[str, Placement]:
    layers, sizes = list(_layers(model, "")), dict.fromkeys(sorted(_places(model)), 0)
    for _, tensor in named_state(model):
        if not nn.parameter.is_lazy(tensor):
            sizes[str(tensor.device)] += tensor.numel() * tensor.element_size()
    return {
        device: Placement([name for name, place in layers if place == device], size)
        for device, size in sizes.items()
    }


def _mapped(
    module: nn.Module, name: str, device: torch.device | None, offloaded: bool
) -> Iterator[tuple[str, nn.Module, torch.device | None, bool]]:
    """Each module, with the device that the nearest hook runs it on and whether it is offloaded."""
    device = hook_device(module) or device
    offloaded = offloaded or bool(getattr(vars(module).get("_hf_hook"), "offload", False))
    yield name, module, device, offloaded
    for key, child in module.named_children():
        yield from _mapped(child, _path(name, key), device, offloaded)


def _stray_attributes(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for key, value in vars(module).items():
        if key not in _REGISTRIES and isinstance(value, (Tensor, list, tuple, dict)):
            try:
                leaves = _tree.flatten(value, "doctor", key)[0]
            except ValueError:  # a cyclic nest is no concern of this report
                continue
            for leaf in leaves:
                state = leaf.parameters() if isinstance(leaf, nn.Module) else [leaf]
                yield from ((key, t) for t in state if isinstance(t, Tensor) and t.dim())


def model_findings(model: nn.Module, accelerators: Sequence[torch.device]) -> Iterator[Finding]:
    moved, empty, strays, used = [], [], [], _places(model)
    for name, module, device, offloaded in _mapped(model, "", None, False):
        own = _own_state(module)
        if offloaded:
            used.add(str(device))
            continue
        extras = list(_stray_attributes(module))
        empty += [_path(name, key) for key, tensor in [*own, *extras] if tensor.is_meta]
        away = [t for _, t in own if device is not None and t.device != device and not t.is_meta]
        moved += [
            f"{name or type(module).__name__} (mapped to {device}, now on {t.device})"
            for t in away[:1]
        ]
        weights = [str(tensor.device) for tensor in module.parameters(recurse=False)]
        homes = set(weights[:1]) or (_places(module) if extras else set())
        for key, tensor in [*own, *extras] if homes else ():
            if str(tensor.device) not in homes and not tensor.is_meta:
                strays.append(f"{_path(name, key)} on {tensor.device}")
        if isinstance(module, _TorchDataParallel):
            used.update(str(accelerators[i]) for i in module.device_ids if isinstance(i, int))
            hooks = {str(place) for part in module.modules() if (place := hook_device(part))}
            if module.device_ids and len(spread := _places(module) | hooks) > 1:
                yield Finding(
                    "data-parallel-over-split-model",
                    f"DataParallel wraps a model that is split over {some_of(sorted(spread))}.",
                    "Use a device map or DataParallel, not both.",
                )
    if moved:
        yield Finding(
            "moved-after-dispatch",
            f"A .to() after the device map moved {some_of(moved)}. The map's hooks still send the "
            "inputs to the old devices.",
            "Do not call .to() or .cuda() on the model or on a module that holds it. Move only the "
            "layers that you add.",
        )
    if empty:
        yield Finding(
            "meta-weights",
            f"{some_of(empty)}: on the meta device, with no values and no hook to load them.",
            "Load the checkpoint with load_state_dict(..., assign=True), or use to_empty() and "
            "initialise them.",
        )
    if strays:
        yield Finding(
            "stray-tensors",
            f"{some_of(list(dict.fromkeys(strays)))}: not on the device of their module's weights.",
            "Register each with register_buffer, so that it moves with its module.",
        )
    split_over = stages.accelerators_of(model)
    if len(split_over) > 1 and not any(map(pipeline_of, model.modules())):
        yield Finding(
            "devices-take-turns",
            f"The model is split over {some_of(list(map(str, split_over)), 8)}, which work one at "
            "a time. By the balance of its weights, a pipeline could make it up to "
            f"{stages.most_gain(model):.1f} times as fast.",
            "Call pydevsync.enable_pipeline(model), or use `pydevsync run --pipeline`. "
            "pydevsync.plan_device_map evens out the work.",
        )
    idle = [str(device) for device in accelerators if str(device) not in used]
    if idle and not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        yield Finding(
            "idle-devices",
            f"{some_of(idle, 8)}: visible, but holding none of the model.",
            "If it fits on one device, use pydevsync.DataParallel or launch; if not, load it "
            'with device_map="auto".',
        )
