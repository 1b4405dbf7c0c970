"""Recognises torch's errors about devices, and words our own."""

import re

from pydevsync._align.calls import Call
from pydevsync._align.moves import find_call_site
from pydevsync._errors import DeviceMismatch, describe

NO_META_VALUES = "One is on the meta device, so it has no values. Load it first."

_ABOUT_DEVICES = re.compile(r"device|\bcpu\b|should be the same", re.IGNORECASE)
_MAX_OPERANDS_SHOWN = 12


def is_about_devices(error: Exception) -> bool:
    """Return whether an error's message suggests that operands were on the wrong devices."""
    return _ABOUT_DEVICES.search(str(error)) is not None


def mismatch_error(call: Call, problem: str) -> DeviceMismatch:
    """Return the error for a call that we do not repair. ``problem`` says why, in sentences."""
    lines = [f"  argument {key}: {describe(tensor)}" for key, tensor in call.operands()]
    if len(lines) > _MAX_OPERANDS_SHOWN:
        lines[_MAX_OPERANDS_SHOWN:] = ["  ..."]
    operand_list = "\n".join(lines)
    site = find_call_site()
    return DeviceMismatch(
        f"auto_align: {call.name} at {site.file}:{site.line} has operands on different devices.\n\n"
        f"{operand_list}\n\n{problem} Nothing was written."
    )
