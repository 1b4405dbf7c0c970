"""Repairs torch's function ``data_parallel``, which unlike the class needs its GPUs."""

import inspect
from collections.abc import Callable

from pydevsync._align.missing import devices
from pydevsync._patches import Patch, wrapped_in_place


def _data_parallel(data_parallel: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Wrap the device indices round, or with no accelerator call the module directly."""
    bound = inspect.signature(data_parallel).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    if devices.has_accelerator():
        if arguments["device_ids"] is not None:
            arguments["device_ids"] = list(map(devices.replace_if_missing, arguments["device_ids"]))
        arguments["output_device"] = devices.replace_if_missing(arguments["output_device"])
        return data_parallel(*bound.args, **bound.kwargs)
    devices.announce_cpu()
    inputs = arguments["inputs"]
    if inputs is None:
        inputs = ()
    elif not isinstance(inputs, tuple):
        inputs = (inputs,)
    module = arguments["module"]
    module_kwargs = arguments["module_kwargs"] or {}
    return module(*inputs, **module_kwargs)


PATCHES = (
    Patch(
        owner="torch.nn.parallel",
        name="data_parallel",
        reason="Ours replaces missing devices, or with no accelerator calls the module directly.",
        feature="the function data_parallel on missing devices",
        value=_data_parallel,
        method=wrapped_in_place,
        optional=True,
    ),
)
