"""Decides which device stands in for one that this machine lacks."""

import re
from numbers import Integral
from typing import Any

import torch

# Some programs replace these in torch.cuda, to fool their libraries. We need the true answers.
from torch.cuda import device_count as cuda_device_count
from torch.cuda import is_available as cuda_is_available

from pydevsync import _torch_private
from pydevsync._align.missing import log

enabled = False  # install() sets it, for the whole process

# An index of -1 is what get_device() gives for a tensor that was meant for a GPU and is on the CPU.
_DEVICE_NAME = re.compile(r"([a-z_]+)(?::(-1|0|[1-9][0-9]{0,17}))?")
_present: set[object] = set()


@_torch_private.constant_when_compiled
def has_cuda() -> bool:
    return torch.cuda.is_initialized() or cuda_is_available()


def cuda_is_missing() -> bool:
    """Whether the CPU stands in for CUDA.

    Asking starts the driver, which fixes CUDA_VISIBLE_DEVICES and rules out a later fork. So ask
    only where the program was about to use CUDA.
    """
    return enabled and not has_cuda()


def _device_count(kind: str) -> int:
    if kind == "cuda":
        return cuda_device_count() if has_cuda() else 0
    return torch.accelerator.device_count()


def accelerator_type() -> str:
    """Return the type of device that a bare index means. With no accelerator that is CUDA."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not _device_count(accelerator.type):
        return "cuda"
    return accelerator.type


@_torch_private.constant_when_compiled
def has_accelerator() -> bool:
    return _device_count(accelerator_type()) > 0


def is_index(device: object) -> bool:
    return isinstance(device, Integral) and not isinstance(device, bool)


def announce_cpu(index: int | None = None) -> None:
    log.announce(f"cuda:{max(index or 0, 0)} is missing; using the CPU", "CUDA is missing")


@_torch_private.constant_when_compiled
def _stand_in_name(device: torch.device | str | int, index_type: str | None) -> str:
    """Return the name of the stand-in, and announce it. It is empty if there is none."""
    if (device, index_type) in _present or _torch_private.is_faking_devices():
        return ""
    name = f"{index_type or accelerator_type()}:{device}" if is_index(device) else str(device)
    parts = _DEVICE_NAME.fullmatch(name)
    if parts is None:
        return ""
    kind = parts[1]
    index = int(parts[2] or 0)
    if kind != "cuda":
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None or kind != accelerator.type:
            return ""
    count = _device_count(kind)
    if kind == "cuda" and count == 0:
        announce_cpu(index)
        return "cpu"
    if 0 < count <= index:
        chosen = f"{kind}:{index % count}"
        log.announce(f"{kind}:{index} is missing; using {chosen}", "an index wraps round")
        return chosen
    if 0 <= index < count:
        _present.add((device, index_type))
    return ""


def stand_in(device: Any, index_type: str | None = None) -> torch.device | None:
    """Return the device to use in place of ``device``, or None if torch is to get it as it is.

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


def existing(device: Any, index_type: str | None = None) -> Any:
    """Return ``device``, or its stand-in if it is missing."""
    return stand_in(device, index_type) or device
