"""The arguments of ``enable_pipeline``, and the count of micro-batches that follows from them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from pydevsync._batches import cut_rules, stated
from pydevsync._batches.cut_rules import Reading

# With n equal stages, 4n micro-batches keep over 80% of the devices busy.
MICRO_BATCHES_PER_DEVICE = 4
# With fewer tokens, the host takes longer to queue a micro-batch than a GPU takes to run it.
MIN_TOKENS = 256
_PIXELS_PER_TOKEN = 16 * 16
# Each may need a thread.
MAX_MICRO_BATCHES = 1024


def check_micro_batches(caller: str, count: object) -> None:
    if count is not None and not (type(count) is int and 1 <= count <= MAX_MICRO_BATCHES):
        raise ValueError(
            f"{caller}: micro_batches is {count!r}, but must be None or a count from 1 to "
            f"{MAX_MICRO_BATCHES}."
        )


@dataclasses.dataclass(frozen=True)
class Options:
    micro_batches: int | None = None
    dim: int = 0
    scalars: str | Callable[..., Any] | None = None
    in_dims: Any = None
    out_dims: Any = None
    check: bool = True

    def __post_init__(self) -> None:
        caller = "enable_pipeline"
        check_micro_batches(caller, self.micro_batches)
        if type(self.dim) is not int:
            raise TypeError(f"{caller}: dim is {self.dim!r}, but must be an integer.")
        if not (callable(self.scalars) or self.scalars in (None, "stack", "mean", "sum")):
            raise ValueError(
                f"{caller}: scalars is {self.scalars!r}, but must be None, 'stack', 'mean', 'sum' "
                "or a function that weighs a micro-batch."
            )
        stated.check_form(self.in_dims, caller=caller, name="in_dims")
        stated.check_form(self.out_dims, caller=caller, name="out_dims")

    def for_inner_modules(self) -> "Options":
        """Return the options that do not depend on the model's own signature."""
        return Options(micro_batches=self.micro_batches, dim=self.dim, check=self.check)


def _tokens(shape: tuple[int, ...], is_floating: bool) -> int:
    """Return how many ids, feature vectors or patches of an image an input has."""
    if not is_floating or len(shape) < 2:
        return math.prod(shape)
    if len(shape) < 4:
        return math.prod(shape[:-1])
    return shape[0] * max(1, math.prod(shape[2:]) // _PIXELS_PER_TOKEN)


def count_for(
    reading: Reading, floating: set[tuple[int, ...]], devices: int, asked: int | None
) -> int:
    """Return into how many micro-batches a call is cut.

    Args:
        floating: The shapes of the call's floating tensors.
    """
    if asked is None:
        shapes = [part.shape for part in reading if part.dim is not None]
        tokens = _tokens(shapes[0], shapes[0] in floating) if shapes else 0
        asked = min(MICRO_BATCHES_PER_DEVICE * devices, tokens // MIN_TOKENS)
    return max(1, min(asked, cut_rules.sample_count(reading)))
