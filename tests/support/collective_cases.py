"""Hypothesis strategies for the calls of the collectives and of the distributed loss.

A case holds no tensor, only shapes, dtypes, options and a seed for the values. So it prints well,
shrinks to a small call, and gives the same tensors on every rank that it is sent to.
"""

import dataclasses

import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support import strategies
from support.collectives import CONCATENATING, EXACT
from support.numerics import FLOATS, strided

# The simplest comes first, and one that is repeated is drawn more often.
_lengths = st.sampled_from([1, 0, 2, 5, 19, 19])
_dims = st.sampled_from([0, 1, -1, -2])


@dataclasses.dataclass(frozen=True)
class LeafCase:
    """One leaf of the trees: its dtype, and its shape and layout in each input."""

    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...]
    layouts: tuple[str, ...]

    def random_inputs(self, devices, *, requires_grad=True):
        """Return the leaf of each input. The values are near 1, so that a product stays finite."""
        inputs = []
        for shape, layout, device in zip(self.shapes, self.layouts, devices, strict=True):
            if self.dtype.is_floating_point:
                values = torch.rand(shape) + 0.6
            else:
                values = torch.randint(-2, 3, shape)
            tensor = strided(values.to(self.dtype).to(device), layout).detach()
            inputs.append(tensor.requires_grad_(requires_grad and self.dtype.is_floating_point))
        return inputs


@dataclasses.dataclass(frozen=True)
class CollectiveCase:
    """One call of a collective. ``options`` are the keywords of ``call`` and ``meaning``."""

    name: str
    options: dict
    leaves: tuple[LeafCase, ...]
    seed: int


@dataclasses.dataclass(frozen=True)
class RankCase:
    """One call of a collective between ranks.

    Attributes:
        root: The member of the group that is ``src`` or ``dst``.
        receivers_pass_none: Whether they do so in a broadcast or scatter, in place of a tree.
    """

    collective: CollectiveCase
    root: int
    receivers_pass_none: bool
    requires_grad: bool


@dataclasses.dataclass(frozen=True)
class ShardedLossCase:
    """One call of the distributed loss.

    Attributes:
        lengths: The length of each rank's shard along ``dim``.
        has_own_target: Whether a rank passes only the target of its own rows.
    """

    loss: strategies.LossCase
    dim: int
    lengths: tuple[int, ...]
    has_own_target: bool
    inplace: bool


@st.composite
def _leaf_cases(draw, dtype, count, uneven_dim):
    """Draw a leaf of ``count`` inputs, whose lengths may differ along ``uneven_dim``."""
    shape = [draw(_lengths) for _ in range(draw(st.sampled_from([2, 2, 3])))]
    shapes = []
    for _ in range(count):
        if uneven_dim is not None:
            shape[uneven_dim] = draw(st.sampled_from([1, 0, 2, 3, 4]))
        shapes.append(tuple(shape))
    layouts = tuple(draw(strategies.named_layouts) for _ in range(count))
    return LeafCase(dtype, tuple(shapes), layouts)


@st.composite
def _collective_cases(draw, name, op, count, dtypes, *, is_uneven):
    options = {"dim": draw(_dims), "split_dim": draw(_dims), "op": op}
    uneven_dim = options["dim"] if is_uneven and name in CONCATENATING else None
    leaves = tuple(draw(_leaf_cases(dtype, count, uneven_dim)) for dtype in dtypes)
    return CollectiveCase(name, options, leaves, seed=draw(strategies.seeds))


@st.composite
def device_cases(draw, name, count, *, leaf_count):
    """Draw a call between ``count`` devices, with any reduction and any dtypes that it takes."""
    op = draw(st.sampled_from(list(EXACT)))
    choices = FLOATS if op == "mean" else [*FLOATS, torch.int64]
    dtypes = [draw(st.sampled_from(choices)) for _ in range(leaf_count)]
    return draw(_collective_cases(name, op, count, dtypes, is_uneven=True))


@st.composite
def rank_cases(draw, name, op, size, *, is_lone):
    """Draw a call between ``size`` ranks.

    Args:
        is_lone: Whether the tree has one tensor, which has routes of its own. Otherwise it has two
            that share a bucket, and one of each dtype that takes another route.
    """
    dtypes = [torch.float32, torch.float32, torch.bfloat16, torch.float64]
    if op != "mean":
        dtypes.append(torch.int16)
    is_uneven = True
    if is_lone:
        dtypes = [draw(st.sampled_from(dtypes))]
        is_uneven = draw(st.sampled_from([False, False, True]))
    return RankCase(
        collective=draw(_collective_cases(name, op, size, dtypes, is_uneven=is_uneven)),
        root=draw(st.sampled_from(range(size))),
        receivers_pass_none=draw(st.booleans()),
        requires_grad=draw(st.sampled_from([True, True, True, False])),
    )


@st.composite
def sharded_loss_cases(draw, dim, size):
    """Draw a loss whose logits are split along ``dim`` into ``size`` shards, some maybe empty."""
    shapes = strategies.sometimes_empty(st.just((3, 5, 41)))
    loss = draw(strategies.loss_cases(shapes, class_dims=[2, 1]))
    length = loss.shape[dim]
    cuts = sorted(draw(st.sampled_from(range(length + 1))) for _ in range(size - 1))
    lengths = [end - start for start, end in zip([0, *cuts], [*cuts, length], strict=True)]
    return ShardedLossCase(
        loss,
        dim,
        tuple(lengths),
        has_own_target=dim == 0 and draw(st.booleans()),
        inplace=draw(st.booleans()),
    )


def draw_examples(strategy, count):
    """Return some examples of a strategy, for ranks that do not run under pytest."""
    examples = []

    @settings(max_examples=count, derandomize=True, database=None, phases=[Phase.generate])
    @given(strategy)
    def collect(example):
        examples.append(example)

    collect()
    return examples
