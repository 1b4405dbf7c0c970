"""Makes the handlers for functions of torch that take a device, which may be missing.

With no accelerator, such a handler calls a *substitute* in place of torch's function. With one, it
calls torch's function, with an index past the last device wrapped round.
"""

from collections.abc import Callable

from pydevsync._align.arguments import Args, Kwargs, get_argument, replace_argument
from pydevsync._align.missing import devices
from pydevsync._patches import Handler


def announce_cpu_for(device: object) -> None:
    """Announce that the CPU stands in for this CUDA device, or for cuda:0 if it names none."""
    was_announced = devices.find_stand_in(device, index_type="cuda") is not None
    if not was_announced:
        devices.announce_cpu()


def _call_with_existing_device(
    function: Callable[..., object],
    args: Args,
    kwargs: Kwargs,
    *,
    device_position: int,
    index_type: str | None,
) -> object:
    device = get_argument(args, kwargs, device_position, "device")
    stand_in = devices.find_stand_in(device, index_type)
    if stand_in is not None:
        args, kwargs = replace_argument(args, kwargs, device_position, "device", stand_in.index)
    return function(*args, **kwargs)


def without_cuda(substitute: Callable[..., object], device_position: int = 0) -> Handler:
    """Return a handler for a function of ``torch.cuda`` that takes a device, or nothing."""

    def handler(function: Callable[..., object], *args: object, **kwargs: object) -> object:
        if devices.cuda_is_missing():
            announce_cpu_for(get_argument(args, kwargs, device_position, "device"))
            return substitute(*args, **kwargs)
        return _call_with_existing_device(
            function, args, kwargs, device_position=device_position, index_type="cuda"
        )

    return handler


def without_accelerator(substitute: Callable[..., object]) -> Handler:
    """Return a handler for a function of ``torch.accelerator`` that takes a device, or nothing."""

    def handler(function: Callable[..., object], *args: object, **kwargs: object) -> object:
        if not devices.has_accelerator():
            announce_cpu_for(get_argument(args, kwargs, 0, "device"))
            return substitute(*args, **kwargs)
        return _call_with_existing_device(
            function, args, kwargs, device_position=0, index_type=None
        )

    return handler
