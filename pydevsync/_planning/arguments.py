"""Checks the arguments of ``plan_device_map``, and finds each device's limit."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, SupportsInt, TypeGuard

import torch
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._devices import DeviceLike, accelerators, resolve_device
from pydevsync._errors import describe
from pydevsync._units import BYTES_PER_UNIT

CALLER = "plan_device_map"
_SIZE = re.compile(r"\s*(?P<number>\d+\.?\d*|\.\d+)\s*(?P<unit>[a-z]*)\s*")


class ModelInputs(NamedTuple):
    """The arguments of a call of the model."""

    args: tuple[object, ...]
    kwargs: dict[str, object]


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def check_model(model: object) -> None:
    """Raise unless this is a module whose memory can be counted."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{CALLER}: model is {describe(model)}, but must be a torch.nn.Module.")
    tensors = _tensors_of(model)
    if not tensors:
        raise ValueError(f"{CALLER}: the model has no parameter or buffer to place.")
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{CALLER}: {name} has no shape yet. Call the model once, which gives its lazy "
                "modules theirs."
            )
        is_strided = tensor.layout is torch.strided and not tensor.is_quantized
        if not is_strided or _torch_private.has_own_dispatch(tensor):
            raise TypeError(
                f"{CALLER}: {name} is a sparse, quantized or distributed {type(tensor).__name__}, "
                "whose memory cannot be counted. Only dense tensors can."
            )


def model_inputs(example: object) -> ModelInputs:
    if isinstance(example, Mapping) and all(isinstance(key, str) for key in example):
        return ModelInputs(args=(), kwargs=dict(example))
    if isinstance(example, tuple):
        return ModelInputs(args=tuple(example), kwargs={})
    advice = " For one argument, write (tensor,)." if isinstance(example, Tensor) else ""
    raise TypeError(
        f"{CALLER}: example is {describe(example)}, but must be a dict of keywords or a tuple of "
        f"arguments for the model.{advice}"
    )


def _is_amount(value: object) -> TypeGuard[SupportsInt]:
    """Return whether a value is a finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    return 0 <= float(value) < math.inf


def check_options(optimizer_bytes: object, training: object) -> None:
    if not _is_amount(optimizer_bytes):
        raise ValueError(
            f"{CALLER}: optimizer_bytes is {optimizer_bytes!r}, but must be a number of bytes for "
            "each trainable element, such as 8 for Adam in float32 or 0 for plain SGD."
        )
    if not isinstance(training, bool):
        raise TypeError(f"{CALLER}: training is {training!r}, but must be True or False.")


def _parse_size(size: object, name: str) -> int:
    if _is_amount(size):
        return int(size)
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.lower())
        if match and match["unit"] in BYTES_PER_UNIT:
            return int(float(match["number"]) * BYTES_PER_UNIT[match["unit"]])
    raise ValueError(
        f"{CALLER}: {name} is {size!r}, but must be a number of bytes, or a string such as "
        '"24GiB" or "500MB".'
    )


def _resolve_accelerator(device: DeviceLike, name: str) -> torch.device:
    resolved = resolve_device(device, CALLER, name)
    if resolved.type == "cpu":
        raise ValueError(
            f"{CALLER}: {name} is {device!r}, but must be an accelerator. A map that names the CPU "
            "offloads weights, which is not planned."
        )
    return resolved


def _parse_max_memory(max_memory: object) -> dict[torch.device, int]:
    if not isinstance(max_memory, Mapping):
        raise TypeError(
            f"{CALLER}: max_memory is {describe(max_memory)}, but must map devices to sizes, as "
            '{0: "24GiB", 1: "24GiB"} does.'
        )
    limits = {}
    for key, size in max_memory.items():
        # accelerate's own dicts have these, for what it offloads.
        if str(key) in ("cpu", "disk"):
            continue
        device = _resolve_accelerator(key, "a key of max_memory")
        if device in limits:
            raise ValueError(f"{CALLER}: max_memory names {device} twice.")
        limits[device] = _parse_size(size, f"max_memory[{key!r}]")
    return limits


def _parse_devices(devices: object) -> list[torch.device]:
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"{CALLER}: devices is {devices!r}, but must be a list of devices.")
    listed = [
        _resolve_accelerator(device, f"devices[{index}]") for index, device in enumerate(devices)
    ]
    for device in listed:
        if listed.count(device) > 1:
            raise ValueError(f"{CALLER}: devices names {device} twice.")
    return listed


def _free_bytes(device: torch.device, model: nn.Module) -> int:
    """Count what is free, what torch has cached, and what the model itself would give back."""
    try:
        free, _ = torch.accelerator.get_memory_info(device)
        cached = torch.accelerator.memory_reserved(device)
        cached -= torch.accelerator.memory_allocated(device)
    except RuntimeError as error:
        raise RuntimeError(
            f"{CALLER}: {device} does not say how much memory is free. Give it in max_memory."
        ) from error
    tensors = _tensors_of(model).values()
    model_bytes = sum(tensor.nbytes for tensor in tensors if tensor.device == device)
    return free + cached + model_bytes


def device_limits(devices: object, max_memory: object, model: nn.Module) -> dict[torch.device, int]:
    """Return the devices to use, in order, each with the bytes that it may hold."""
    if not accelerators():
        raise RuntimeError(f"{CALLER}: this process has no accelerator to plan for.")
    stated = {} if max_memory is None else _parse_max_memory(max_memory)
    if devices is not None:
        chosen = _parse_devices(devices)
    elif max_memory is not None:
        chosen = sorted(stated, key=lambda device: device.index)
    else:
        chosen = accelerators()
    if not chosen:
        name = "max_memory" if devices is None else "devices"
        raise ValueError(f"{CALLER}: {name} names no accelerator, but must name at least one.")
    return {
        device: stated[device] if device in stated else _free_bytes(device, model)
        for device in chosen
    }
