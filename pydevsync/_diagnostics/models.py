"""Where a model's layers are, and what is wrong with that."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pydevsync import _torch_private, _tree
from pydevsync._parallel.placement import device_map_device, named_state
from pydevsync._pipeline import stages
from pydevsync._pipeline.enabling import pipeline_of

_TorchDataParallel = nn.DataParallel  # before install() can replace it
_REGISTRIES = (
    _torch_private.MODULE_PARAMETERS,
    _torch_private.MODULE_BUFFERS,
    _torch_private.MODULE_CHILDREN,
)
_DEVICES_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem: a code that a program can test for, and two sentences for a person."""

    code: str
    cause: str
    fix: str


@dataclasses.dataclass(frozen=True)
class Placement:
    """The largest layers that lie wholly on one device, and the bytes that it holds."""

    layers: list[str]
    bytes: int


def list_some(names: Sequence[str], limit: int = 4) -> str:
    """Join the first names with commas, and say how many more there are."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text


def _qualified_name(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def _display_name(module: nn.Module, name: str) -> str:
    """Return a module's name, or its class's for the outermost one, which has none."""
    return name or type(module).__name__


def _own_state(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the named parameters and buffers of a module, without those of its children."""
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _devices_of(module: nn.Module) -> set[str]:
    return {str(tensor.device) for _, tensor in named_state(module)}


def _largest_layers(module: nn.Module, name: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the device of each outermost module or tensor that is on one device."""
    devices = _devices_of(module)
    if len(devices) == 1:
        yield _display_name(module, name), devices.pop()
    elif len(devices) > 1:
        for key, tensor in _own_state(module):
            yield _qualified_name(name, key), str(tensor.device)
        for key, child in module.named_children():
            yield from _largest_layers(child, _qualified_name(name, key))


def placements(model: nn.Module) -> dict[str, Placement]:
    """Return what each device holds of a model."""
    layers = collections.defaultdict(list)
    for name, device in _largest_layers(model, name=""):
        layers[device].append(name)
    sizes: collections.Counter[str] = collections.Counter()
    for _, tensor in named_state(model):
        if not nn.parameter.is_lazy(tensor):
            sizes[str(tensor.device)] += tensor.numel() * tensor.element_size()
    return {
        device: Placement(layers[device], sizes[device]) for device in sorted(_devices_of(model))
    }


class _MappedModule(NamedTuple):
    """A module, with what accelerate's hooks on it and on those around it do.

    Attributes:
        mapped_device: Where the nearest hook sends its inputs, or None without a device map.
        is_offloaded: Whether a hook loads its weights for each call.
    """

    name: str
    module: nn.Module
    mapped_device: torch.device | None
    is_offloaded: bool


def _walk(
    module: nn.Module,
    name: str = "",
    *,
    mapped_device: torch.device | None = None,
    is_offloaded: bool = False,
) -> Iterator[_MappedModule]:
    """Yield a module and all those inside it. The keywords say what holds for its parent."""
    mapped_device = device_map_device(module) or mapped_device
    hook = vars(module).get("_hf_hook")
    if getattr(hook, "offload", False):
        is_offloaded = True
    yield _MappedModule(name, module, mapped_device, is_offloaded)
    for key, child in module.named_children():
        yield from _walk(
            child,
            _qualified_name(name, key),
            mapped_device=mapped_device,
            is_offloaded=is_offloaded,
        )


def _unregistered_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in a module's other attributes, which ``to`` does not move.

    Each comes with the name of its attribute. A single number works on any device, and is left out.
    """
    for key, value in vars(module).items():
        if key in _REGISTRIES or not isinstance(value, Tensor | list | tuple | dict):
            continue
        try:
            leaves, _ = _tree.flatten(value, "doctor", key)
        except ValueError:  # a cyclic nest is no concern of this report
            continue
        for leaf in leaves:
            candidates = leaf.parameters() if isinstance(leaf, nn.Module) else [leaf]
            for candidate in candidates:
                if isinstance(candidate, Tensor) and candidate.dim() > 0:
                    yield key, candidate


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*_own_state(module), *_unregistered_tensors(module)]


def _find_data_parallel_over_split_model(modules: list[_MappedModule]) -> Iterator[Finding]:
    for mapped in modules:
        wrapper = mapped.module
        if not isinstance(wrapper, _TorchDataParallel) or not wrapper.device_ids:
            continue
        devices = _devices_of(wrapper)
        for inner in wrapper.modules():
            mapped_device = device_map_device(inner)
            if mapped_device is not None:
                devices.add(str(mapped_device))
        if len(devices) > 1:
            yield Finding(
                "data-parallel-over-split-model",
                f"DataParallel wraps a model that is split over {list_some(sorted(devices))}.",
                "Use a device map or DataParallel, not both.",
            )


def _find_moves_after_dispatch(modules: list[_MappedModule]) -> Iterator[Finding]:
    moved = []
    for name, module, mapped_device, _ in modules:
        if mapped_device is None:
            continue
        for _, tensor in _own_state(module):
            if tensor.device != mapped_device and not tensor.is_meta:
                whereabouts = f"mapped to {mapped_device}, now on {tensor.device}"
                moved.append(f"{_display_name(module, name)} ({whereabouts})")
                break
    if moved:
        yield Finding(
            "moved-after-dispatch",
            f"A .to() after the device map moved {list_some(moved)}. The map's hooks still send "
            "the inputs to the old devices.",
            "Do not call .to() or .cuda() on the model or on a module that holds it. Move only the "
            "layers that you add.",
        )


def _find_meta_weights(modules: list[_MappedModule]) -> Iterator[Finding]:
    names = []
    for mapped in modules:
        for key, tensor in _own_tensors(mapped.module):
            if tensor.is_meta:
                names.append(_qualified_name(mapped.name, key))
    if names:
        yield Finding(
            "meta-weights",
            f"{list_some(names)}: on the meta device, with no values and no hook to load them.",
            "Load the checkpoint with load_state_dict(..., assign=True), or use to_empty() and "
            "initialise them.",
        )


def _off_device_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return a module's own tensors that are not with its first parameter.

    If it has no parameter, they must be with some parameter or buffer in it or in its children.
    """
    unregistered = list(_unregistered_tensors(module))
    first_parameter = next(module.parameters(recurse=False), None)
    if first_parameter is not None:
        expected_devices = {str(first_parameter.device)}
    elif unregistered:
        expected_devices = _devices_of(module)
    else:
        return []
    if not expected_devices:
        return []
    return [
        (key, tensor)
        for key, tensor in [*_own_state(module), *unregistered]
        if str(tensor.device) not in expected_devices and not tensor.is_meta
    ]


def _find_stray_tensors(modules: list[_MappedModule]) -> Iterator[Finding]:
    descriptions = []
    for mapped in modules:
        for key, tensor in _off_device_tensors(mapped.module):
            descriptions.append(f"{_qualified_name(mapped.name, key)} on {tensor.device}")
    if descriptions:
        # One attribute may hold many tensors.
        distinct = list(dict.fromkeys(descriptions))
        yield Finding(
            "stray-tensors",
            f"{list_some(distinct)}: not on the device of their module's weights.",
            "Register each with register_buffer, so that it moves with its module.",
        )


def _find_devices_taking_turns(model: nn.Module) -> Iterator[Finding]:
    devices = [str(device) for device in stages.accelerators_of(model)]
    if len(devices) > 1 and not any(map(pipeline_of, model.modules())):
        yield Finding(
            "devices-take-turns",
            f"The model is split over {list_some(devices, limit=_DEVICES_SHOWN)}, which work one "
            "at a time. By the balance of its weights, a pipeline could make it up to "
            f"{stages.max_speedup(model):.1f} times as fast.",
            "Call pydevsync.enable_pipeline(model), or use `pydevsync run --pipeline`. "
            "pydevsync.plan_device_map evens out the work.",
        )


def _find_idle_devices(model: nn.Module, accelerators: Sequence[torch.device]) -> Iterator[Finding]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return  # the other devices belong to other ranks
    used = _devices_of(model)
    for mapped in _walk(model):
        if mapped.is_offloaded:
            used.add(str(mapped.mapped_device))
        elif isinstance(mapped.module, _TorchDataParallel):
            indices = [index for index in mapped.module.device_ids if isinstance(index, int)]
            used.update(str(accelerators[index]) for index in indices)
    idle = [str(device) for device in accelerators if str(device) not in used]
    if idle:
        yield Finding(
            "idle-devices",
            f"{list_some(idle, limit=_DEVICES_SHOWN)}: visible, but holding none of the model.",
            "If it fits on one device, use pydevsync.DataParallel or launch; if not, load it "
            'with device_map="auto".',
        )


def model_findings(model: nn.Module, accelerators: Sequence[torch.device]) -> Iterator[Finding]:
    """Yield what is wrong with the placement of a model, or could be better."""
    # The weights of an offloaded module are meant to be elsewhere.
    resident = [mapped for mapped in _walk(model) if not mapped.is_offloaded]
    yield from _find_data_parallel_over_split_model(resident)
    yield from _find_moves_after_dispatch(resident)
    yield from _find_meta_weights(resident)
    yield from _find_stray_tensors(resident)
    yield from _find_devices_taking_turns(model)
    yield from _find_idle_devices(model, accelerators)
