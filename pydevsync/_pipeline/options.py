"""The arguments of ``enable_pipeline``, and the count of micro-batches that follows from them."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from pydevsync._batches import split_rules, stated
from pydevsync._batches.merge_rules import Shape
from pydevsync._batches.split_rules import SplitSpec

# The public function that errors and warnings name.
CALLER = "enable_pipeline"

# With n equal stages, 4n micro-batches keep over 80% of the devices busy.
MICRO_BATCHES_PER_DEVICE = 4
# With fewer tokens, the host takes longer to queue a micro-batch than a GPU takes to run it.
MIN_TOKENS = 256
_PIXELS_PER_TOKEN = 16 * 16
# Each micro-batch may need a thread.
MAX_MICRO_BATCHES = 1024


def check_micro_batches(caller: str, count: object) -> None:
    """Raise ValueError unless ``count`` is a valid value for ``micro_batches``."""
    if count is not None and not (type(count) is int and 1 <= count <= MAX_MICRO_BATCHES):
        raise ValueError(
            f"{caller}: micro_batches is {count!r}, but must be None or a count from 1 to "
            f"{MAX_MICRO_BATCHES}."
        )


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked arguments of ``enable_pipeline``.

    The pickle of a whole model holds this class by its path, and its fields by their names.
    """

    micro_batches: int | None = None
    dim: int = 0
    scalars: str | Callable[..., float | Tensor] | None = None
    in_dims: Any = None
    out_dims: Any = None
    check: bool = True

    def __post_init__(self) -> None:
        check_micro_batches(CALLER, self.micro_batches)
        if type(self.dim) is not int:
            raise TypeError(f"{CALLER}: dim is {self.dim!r}, but must be an integer.")
        if not (callable(self.scalars) or self.scalars in (None, "stack", "mean", "sum")):
            raise ValueError(
                f"{CALLER}: scalars is {self.scalars!r}, but must be None, 'stack', 'mean', 'sum' "
                "or a function that weighs a micro-batch."
            )
        stated.check_form(self.in_dims, caller=CALLER, name="in_dims")
        stated.check_form(self.out_dims, caller=CALLER, name="out_dims")

    def for_inner_modules(self) -> "Options":
        """Return the options that do not depend on the model's own signature."""
        return Options(micro_batches=self.micro_batches, dim=self.dim, check=self.check)


def count_micro_batches(
    spec: SplitSpec, *, requested: int | None, device_count: int, floating_shapes: Collection[Shape]
) -> int:
    """Return into how many micro-batches a call is split.

    Args:
        requested: The option ``micro_batches``. With None, the first input that is split decides.
        floating_shapes: The shapes of the call's floating-point tensors.
    """
    count = requested
    if count is None:
        shapes = [entry.shape for entry in spec if entry.dim is not None]
        tokens = 0
        if shapes:
            tokens = _count_tokens(shapes[0], is_floating=shapes[0] in floating_shapes)
        count = min(MICRO_BATCHES_PER_DEVICE * device_count, tokens // MIN_TOKENS)
    return max(1, min(count, split_rules.sample_count(spec)))


def _count_tokens(shape: Shape, *, is_floating: bool) -> int:
    """Return how many ids, feature vectors or patches of an image an input has."""
    if not is_floating or len(shape) < 2:
        return math.prod(shape)
    if len(shape) < 4:
        *token_dims, _features = shape
        return math.prod(token_dims)
    images, _channels, *pixel_dims = shape
    return images * max(1, math.prod(pixel_dims) // _PIXELS_PER_TOKEN)
