"""Finds where a model is, and whether it can be replicated from there."""

import torch
from torch import Tensor, nn

from pydevsync._align.calls import can_move
from pydevsync._devices import resolve_device
from pydevsync._parallel.copying import HOOK_DEVICE
from pydevsync._parallel.quantized import is_quantized_weight

_META = torch.device("meta")


def named_state(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the parameters and then the buffers of a model, each with its name."""
    return [*model.named_parameters(), *model.named_buffers()]


def formats_of(model: nn.Module) -> list[tuple[torch.device, torch.dtype]]:
    """Return the device and dtype of each parameter and buffer."""
    return [(tensor.device, tensor.dtype) for _, tensor in named_state(model)]


def device_map_device(module: nn.Module) -> torch.device | None:
    """Return the device on which a device map has told this module to run, if it has."""
    accelerate_hook = vars(module).get("_hf_hook")
    device = getattr(accelerate_hook, HOOK_DEVICE, None)
    return None if device is None else resolve_device(device, "pydevsync", HOOK_DEVICE)


def devices_of(model: nn.Module) -> set[torch.device]:
    """Return the devices of a model's parameters and buffers, and those of its device map."""
    devices = {tensor.device for _, tensor in named_state(model)}
    for module in model.modules():
        device = device_map_device(module)
        if device is not None:
            devices.add(device)
    return devices


def is_spread(devices: set[torch.device]) -> bool:
    """Return whether a model on these devices is split or offloaded."""
    return len(devices) > 1 or _META in devices


def device_names(devices: set[torch.device]) -> str:
    return ", ".join(sorted(map(str, devices)))


def starting_from(device: torch.device, devices: list[torch.device]) -> list[torch.device]:
    """Return ``devices`` with ``device`` first. If it is not among them, it replaces the first."""
    others = list(devices)
    if device in others:
        others.remove(device)
    else:
        del others[0]
    return [device, *others]


def check_copyable(model: nn.Module, caller: str) -> None:
    """Raise RuntimeError if one of the model's tensors cannot be copied to another device."""
    for name, tensor in named_state(model):
        if nn.parameter.is_lazy(tensor):
            raise RuntimeError(
                f"{caller}: {name} is not initialised. Run the bare model once first."
            )
        if tensor.is_quantized or not (can_move(tensor) or is_quantized_weight(tensor)):
            raise RuntimeError(
                f"{caller}: {name} is quantized or distributed (a {type(tensor).__name__}), and "
                "cannot be copied. Load it in each of several processes, with pydevsync.launch."
            )


def check_on_device(model: nn.Module, device: torch.device, caller: str) -> None:
    """Raise RuntimeError unless all of the model is on ``device``."""
    devices = devices_of(model)
    if is_spread(devices):
        raise RuntimeError(
            f"{caller}: the model is split over {device_names(devices)}, by a device map or by "
            "hand, so it cannot be replicated. Call the model itself (.module), or load it "
            f'without a device map and move all of it with .to("{device}").'
        )
    for name, tensor in named_state(model):
        if tensor.device != device:
            raise RuntimeError(
                f"{caller}: module must have its parameters and buffers on {device} "
                f'(device_ids[0]), but {name} is on {tensor.device}. Move it with .to("{device}").'
            )
