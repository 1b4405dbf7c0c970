"""Makes transformers choose its kernels for the devices that a model is really on.

After ``from_pretrained(device_map="cuda")`` it would ask for the properties of the device in the
map, without first asking whether there is one.
"""

import inspect
from collections.abc import Callable
from typing import Any

from pydevsync._align.missing import devices
from pydevsync._patches import Patch


def _existing_name(device: object) -> object:
    stand_in = devices.stand_in(device)
    return device if stand_in is None else str(stand_in)


def _set_use_kernels(set_use_kernels: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(set_use_kernels).bind(*args, **kwargs)
    device_map = bound.arguments.get("device_map")
    if isinstance(device_map, dict):
        bound.arguments["device_map"] = {
            name: _existing_name(device) for name, device in device_map.items()
        }
    return set_use_kernels(*bound.args, **bound.kwargs)


PATCHES = (
    Patch(
        owner="transformers.modeling_utils:PreTrainedModel",
        name="set_use_kernels",
        reason="Kernels are chosen for the devices that the model is really on.",
        feature="transformers' device maps with missing devices",
        value=_set_use_kernels,
        optional=True,
    ),
)
