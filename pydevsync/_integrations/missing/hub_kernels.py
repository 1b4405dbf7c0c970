"""Makes transformers choose its kernels for the devices that a model is really on.

After ``from_pretrained(device_map="cuda")`` it would ask for the properties of the device in the
map, without first asking whether there is one.
"""

import inspect
from collections.abc import Callable

from pydevsync._align.missing import devices
from pydevsync._patches import Patch


def _replace_entry_if_missing(device: object) -> object:
    """Return an entry of a device map, or the name of its stand-in if it is missing."""
    stand_in = devices.find_stand_in(device)
    return device if stand_in is None else str(stand_in)


def _set_use_kernels(
    set_use_kernels: Callable[..., object], *args: object, **kwargs: object
) -> object:
    bound = inspect.signature(set_use_kernels).bind(*args, **kwargs)
    device_map = bound.arguments.get("device_map")
    if isinstance(device_map, dict):
        bound.arguments["device_map"] = {
            name: _replace_entry_if_missing(device) for name, device in device_map.items()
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
