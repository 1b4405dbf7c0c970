"""Turns the ways of naming a device into one that can be compared."""

import torch

DeviceLike = torch.device | str | int
_found = {torch.device("cpu")}
_LACKED_DTYPES = {"mps": (torch.float64, torch.complex128)}


def stand_in(device: DeviceLike) -> torch.device | None:
    """Return the device to use for one that is missing. There is none but under ``install``."""
    return None


def resolve_device(device: DeviceLike, caller: str, name: str = "device") -> torch.device:
    """The CPU without an index, or an accelerator that exists with its index."""
    if type(device) is torch.device and not torch.compiler.is_compiling() and device in _found:
        return device
    if isinstance(device, bool) or not isinstance(device, (torch.device, str, int)):
        raise TypeError(
            f"{caller}: {name} is {device!r}, but must be a torch.device, a string or an index."
        )
    device = stand_in(device) or device
    try:
        named = torch.device(device)
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"{caller}: {name} is {device!r}, which names no device. {_choices()}"
        ) from error
    if named.type == "cpu":
        return torch.device("cpu")
    if torch.compiler.is_compiling():
        return torch.empty(0, device=named).device
    accelerator = torch.accelerator.current_accelerator()
    count = (
        torch.accelerator.device_count() if accelerator and accelerator.type == named.type else 0
    )
    # An index is stored in 8 bits, so a large one wraps around.
    written = str(device).rpartition(":")[2]
    index = int(written) if written.lstrip("-").isdigit() else None
    if not 0 <= (index or 0) < count:
        raise ValueError(
            f"{caller}: {name} is {device!r}, but there is no such device. {_choices()}"
        )
    if index is None:
        return torch.device(named.type, torch.accelerator.current_device_index())
    _found.add(named)
    return named


def accelerators() -> list[torch.device]:
    """Every visible accelerator. It initialises none."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    return [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())]


def current_device() -> torch.device:
    """The current accelerator, or the CPU if there is none."""
    if not (present := accelerators()):
        return torch.device("cpu")
    return present[torch.accelerator.current_device_index()]


def lacked_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    return _LACKED_DTYPES.get(device.type, ())


def _choices() -> str:
    return f"This process has: {', '.join(['cpu', *map(str, accelerators())])}."
