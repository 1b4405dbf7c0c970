"""Turns the ways of naming a device into one ``torch.device`` that can be compared."""

import torch

DeviceLike = torch.device | str | int

# The devices that are known to exist, in the form that resolve_device returns.
_resolved = {torch.device("cpu")}
_LACKED_DTYPES = {"mps": (torch.float64, torch.complex128)}


def stand_in(device: DeviceLike) -> torch.device | None:
    """Return the device to use in place of one that is missing, or None to use it as it is.

    This version always returns None. ``install`` replaces it with one that repairs missing devices.
    """
    return None


def resolve_device(device: DeviceLike, caller: str, name: str = "device") -> torch.device:
    """Return the CPU without an index, or an accelerator that exists with its index.

    Args:
        caller: The public function that errors name.
        name: What errors call the device.
    """
    if type(device) is torch.device and not torch.compiler.is_compiling() and device in _resolved:
        return device
    if isinstance(device, bool) or not isinstance(device, (torch.device, str, int)):
        raise TypeError(
            f"{caller}: {name} is {device!r}, but must be a torch.device, a string or an index."
        )
    replacement = stand_in(device)
    if replacement is not None:
        device = replacement
    try:
        parsed = torch.device(device)
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"{caller}: {name} is {device!r}, which names no device. {_list_devices()}"
        ) from error
    if parsed.type == "cpu":
        return torch.device("cpu")
    if torch.compiler.is_compiling():
        # A new tensor's device has the current index, in a way that Dynamo can trace.
        return torch.empty(0, device=parsed).device

    count = _count_devices(parsed.type)
    index = _written_index(device)
    exists = count > 0 if index is None else 0 <= index < count
    if not exists:
        raise ValueError(
            f"{caller}: {name} is {device!r}, but there is no such device. {_list_devices()}"
        )
    if index is None:
        return torch.device(parsed.type, torch.accelerator.current_device_index())
    _resolved.add(parsed)
    return parsed


def _count_devices(device_type: str) -> int:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device_type:
        return 0
    return torch.accelerator.device_count()


def _written_index(device: DeviceLike) -> int | None:
    """Return a device's index as the user wrote it, or None if there is none.

    ``torch.device`` stores its index in 8 bits, so a large one would wrap around.
    """
    _, _, text = str(device).rpartition(":")
    return int(text) if text.lstrip("-").isdigit() else None


def _list_devices() -> str:
    names = ["cpu", *map(str, accelerators())]
    return f"This process has: {', '.join(names)}."


def accelerators() -> list[torch.device]:
    """Return every visible accelerator, without initialising any."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    count = torch.accelerator.device_count()
    return [torch.device(accelerator.type, index) for index in range(count)]


def current_device() -> torch.device:
    """Return the current accelerator, or the CPU if there is none."""
    devices = accelerators()
    if not devices:
        return torch.device("cpu")
    return devices[torch.accelerator.current_device_index()]


def lacked_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    """Return the dtypes that a tensor on this device cannot have."""
    return _LACKED_DTYPES.get(device.type, ())
