"""Decides which device stands in for one that this machine lacks."""

import re
from numbers import Integral
from typing import SupportsInt, TypeGuard, TypeVar

import torch

# Some programs replace these in torch.cuda, to fool their libraries. We need the true answers.
from torch.cuda import device_count as cuda_device_count
from torch.cuda import is_available as cuda_is_available

from pydevsync import _torch_private
from pydevsync._align.missing import log

T = TypeVar("T")

# Whether missing devices are repaired. install() sets it, for the whole process.
enabled = False

# An index of -1 is what get_device() gives for a tensor that was meant for a GPU and is on the CPU.
_DEVICE_NAME = re.compile(r"(?P<type>[a-z_]+)(?::(?P<index>-1|0|[1-9][0-9]{0,17}))?")
# The arguments of _stand_in_name that have been found to name a device of this machine.
_known_to_exist: set[tuple[torch.device | str | int, str | None]] = set()


@_torch_private.constant_when_compiled
def has_cuda() -> bool:
    return torch.cuda.is_initialized() or cuda_is_available()


def cuda_is_missing() -> bool:
    """Return whether the CPU stands in for CUDA.

    Asking starts the driver, which fixes CUDA_VISIBLE_DEVICES and rules out a later fork. So ask
    only where the program was about to use CUDA.
    """
    return enabled and not has_cuda()


def _device_count(device_type: str) -> int:
    if device_type == "cuda":
        return cuda_device_count() if has_cuda() else 0
    return torch.accelerator.device_count()


def accelerator_type() -> str:
    """Return the type of device that a bare index means. With no accelerator that is CUDA."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or _device_count(accelerator.type) == 0:
        return "cuda"
    return accelerator.type


@_torch_private.constant_when_compiled
def has_accelerator() -> bool:
    return _device_count(accelerator_type()) > 0


def is_index(device: object) -> TypeGuard[SupportsInt]:
    """Return whether a device is given as a bare index, which may be an integer of numpy's."""
    return isinstance(device, Integral) and not isinstance(device, bool)


def announce_cpu(index: int = 0) -> None:
    """Tell the user that the CPU stands in for the CUDA device of this index."""
    log.announce(f"cuda:{max(index, 0)} is missing; using the CPU", "CUDA is missing")


@_torch_private.constant_when_compiled
def _stand_in_name(device: torch.device | str | int, index_type: str | None) -> str:
    """Return the name of the stand-in, and announce it. The name is empty if there is none."""
    if (device, index_type) in _known_to_exist or _torch_private.is_faking_devices():
        return ""
    name = f"{index_type or accelerator_type()}:{device}" if is_index(device) else str(device)
    match = _DEVICE_NAME.fullmatch(name)
    if match is None:
        return ""
    device_type = match["type"]
    index = int(match["index"] or 0)
    if device_type != "cuda":
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None or device_type != accelerator.type:
            return ""

    count = _device_count(device_type)
    if device_type == "cuda" and count == 0:
        announce_cpu(index)
        return "cpu"
    if 0 < count <= index:
        stand_in = f"{device_type}:{index % count}"
        log.announce(f"{device_type}:{index} is missing; using {stand_in}", "an index wraps round")
        return stand_in
    if 0 <= index < count:
        _known_to_exist.add((device, index_type))
    return ""


def find_stand_in(device: object, index_type: str | None = None) -> torch.device | None:
    """Return the device to use in place of ``device``, or None if torch is to get it as it is.

    A stand-in is announced to the user.

    Args:
        device: Anything. What names no missing device is left for torch to take or to refuse.
        index_type: The type of device that a bare index means, if not the accelerator's.
    """
    if not enabled or device is None:
        return None
    if isinstance(device, torch.device):
        if device.type == "cpu":
            return None
    elif is_index(device):
        device = int(device)
    elif not isinstance(device, str):
        return None
    name = _stand_in_name(device, index_type)
    return torch.device(name) if name else None


def replace_if_missing(device: T, index_type: str | None = None) -> T | torch.device:
    """Return ``device``, or its stand-in if it is missing."""
    stand_in = find_stand_in(device, index_type)
    return device if stand_in is None else stand_in
