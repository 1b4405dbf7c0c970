"""torch's function ``data_parallel``, which unlike the class refuses a machine with no GPU."""

import inspect
from collections.abc import Callable
from typing import Any

from pydevsync._align.missing import devices
from pydevsync._patches import Patch, wrapped_in_place


def _data_parallel(data_parallel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(data_parallel).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    if devices.has_accelerator():
        if arguments["device_ids"] is not None:
            arguments["device_ids"] = list(map(devices.existing, arguments["device_ids"]))
        arguments["output_device"] = devices.existing(arguments["output_device"])
        return data_parallel(*bound.args, **bound.kwargs)
    devices.announce_cpu()
    inputs = arguments["inputs"]
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return arguments["module"](*inputs, **(arguments["module_kwargs"] or {}))


PATCHES = (
    Patch(
        owner="torch.nn.parallel",
        name="data_parallel",
        reason="It calls the module directly where there is no accelerator.",
        feature="the function data_parallel on missing devices",
        value=_data_parallel,
        method=wrapped_in_place,
        optional=True,
    ),
)
