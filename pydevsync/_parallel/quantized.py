"""The 4-bit and 8-bit weights of bitsandbytes, which keep their scales in their attributes.

Their classes are known by name, so that the package is never imported.
"""

import functools
from collections.abc import Iterable
from typing import Any

_WEIGHT_CLASSES = frozenset(("Params4bit", "Int8Params"))


@functools.lru_cache(maxsize=1024)
def _bitsandbytes_bases(cls: type) -> frozenset[str]:
    """Return the names of the classes of bitsandbytes that ``cls`` is or derives from."""
    bases = [base for base in cls.__mro__ if str(base.__module__).startswith("bitsandbytes.")]
    return frozenset(base.__name__ for base in bases)


def is_quantized_weight(value: object) -> bool:
    """Return whether this is such a weight, whose attributes each replica needs a copy of."""
    cls: type = type(value)
    return not _WEIGHT_CLASSES.isdisjoint(_bitsandbytes_bases(cls))


def is_quantization_state(value: object) -> bool:
    """Return whether this is quantization state, or the dict of a quantized weight's attributes."""
    if type(value) is dict:
        return "quant_state" in value or "SCB" in value
    return type(value).__name__ in ("QuantState", "MatmulLtState")


def matmul_states(objects: Iterable[object]) -> list[Any]:
    """Return those of the objects in which an 8-bit layer keeps its state."""
    return [value for value in objects if type(value).__name__ == "MatmulLtState"]


def forget_outliers(states: Iterable[Any]) -> None:
    """Clear the outlier columns that each 8-bit layer has noted for its last input.

    They are read only within that call, so they are neither a lost write nor a change of the model.
    """
    for state in states:
        state.idx = None
