"""Hypothesis strategies for the operands and the keywords of the losses.

A strategy draws no tensor, only a description that prints well: shapes, dtypes, keywords and a seed
for the values. So a failure shrinks to a small call that can be typed again. In each list of
choices the simplest comes first, and one that is repeated is drawn more often.
"""

import dataclasses

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from support.numerics import FLOATS, STRIDES, leaf
from support.post_training import FIELDS

floating_dtypes = st.sampled_from(FLOATS)
named_layouts = st.sampled_from(STRIDES)
seeds = st.integers(0, 255)

# Leaves a keyword out.
DEFAULT = object()

_reductions = st.sampled_from(
    [
        *({}, {}, {"reduction": "sum"}, {"reduction": "none"}),
        *({"normalizer": 7}, {"normalizer": 2.5}, {"normalizer": torch.tensor(11)}),
        *({"reduction": "sum"}, {"reduction": "none"}),
    ]
)


def examples(count):
    """Return the settings for ``count`` examples, which all share the test's fixtures.

    After about ten, hypothesis spends many examples on variations of earlier ones. So a test covers
    more with a few examples for each of several pytest parameters, than with many in one run.
    """
    unchecked = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    return settings(max_examples=count, suppress_health_check=unchecked)


def seed_torch(seed):
    """Make an example's values the same each time that hypothesis runs it."""
    torch.default_generator.manual_seed(seed)


def keywords(**choices):
    """Return a strategy for a dict in which each keyword has one of its choices."""

    def without_defaults(drawn):
        return {name: value for name, value in drawn.items() if value is not DEFAULT}

    strategies = {name: st.sampled_from(values) for name, values in choices.items()}
    return st.fixed_dictionaries(strategies).map(without_defaults)


@st.composite
def sometimes_empty(draw, shapes):
    """Draw a shape, and one time in eight make one of its dimensions empty."""
    shape = list(draw(shapes))
    if draw(st.sampled_from([False] * 7 + [True])):
        shape[draw(st.sampled_from(range(len(shape))))] = 0
    return tuple(shape)


@dataclasses.dataclass(frozen=True)
class MemoryLayout:
    """How a tensor lies in a larger one.

    Attributes:
        order: Its dimensions, from the outermost in memory to the innermost.
        steps: For each dimension, 1 if it is dense, or 2 if it skips every other element.
        offsets: For each dimension, how many elements come before its first.
    """

    order: tuple[int, ...]
    steps: tuple[int, ...]
    offsets: tuple[int, ...]

    def random_tensor(self, shape, dtype, device):
        base_shape = [shape[dim] * self.steps[dim] + self.offsets[dim] for dim in self.order]
        base = leaf(*base_shape, device=device, dtype=dtype).detach()
        base = base.permute([self.order.index(dim) for dim in range(len(shape))])
        pairs = zip(self.offsets, self.steps, strict=True)
        return base[tuple(slice(offset, None, step) for offset, step in pairs)]


# One draw gives both, for one dimension.
_steps_and_offsets = st.sampled_from(
    [(step, offset) for step in (1, 1, 1, 2) for offset in (0, 0, 1, 3)]
)


@st.composite
def memory_layouts(draw, ndim):
    """Draw any strides, gaps and offset for a tensor of ``ndim`` dimensions."""
    order = range(ndim)
    if draw(st.booleans()):
        order = draw(st.permutations(order))
    steps, offsets = zip(*[draw(_steps_and_offsets) for _ in range(ndim)], strict=True)
    return MemoryLayout(tuple(order), steps, offsets)


@dataclasses.dataclass(frozen=True)
class LossCase:
    """One call of a cross-entropy. ``options`` has no ``class_dim`` and no ``weight``."""

    shape: tuple[int, ...]
    class_dim: int
    has_probabilities: bool
    has_weight: bool
    options: dict
    seed: int

    @property
    def classes(self):
        return self.shape[self.class_dim]

    def random_target(self):
        """Return probabilities, or labels of which some are ignored. The last is the last class."""
        if self.has_probabilities:
            return torch.rand(self.shape)
        row_shape = self.shape[: self.class_dim] + self.shape[self.class_dim + 1 :]
        ignore_index = self.options.get("ignore_index", -100)
        if 0 in self.shape:
            return torch.full(row_shape, ignore_index)
        labels = torch.randint(self.classes, row_shape)
        labels[torch.rand(row_shape) < 0.25] = ignore_index
        labels.view(-1)[-1] = self.classes - 1
        return labels

    def random_weight(self, dtype):
        """Return class weights, or None if the case has none."""
        return (torch.rand(self.classes) + 0.1).to(dtype) if self.has_weight else None


_torch_keywords = keywords(
    label_smoothing=[DEFAULT, DEFAULT, 0.1, 1.0], shift=[DEFAULT, DEFAULT, True]
)
_kernel_keywords = keywords(
    logit_scale=[DEFAULT, DEFAULT, DEFAULT, 0.3, 0.7, -1.5],
    softcap=[DEFAULT, DEFAULT, 4.0, 1e4],
    z_loss=[DEFAULT, 0.01],
)


@st.composite
def loss_cases(draw, shapes, *, class_dims=None, for_torch=False):
    """Draw a ``LossCase``.

    Args:
        shapes: A strategy for the shape of the logits with their classes last.
        class_dims: The places to which the classes may move. By default they may move anywhere.
        for_torch: Whether to leave out what torch's loss cannot take over.
    """
    *shape, classes = draw(shapes)
    class_dim = draw(st.sampled_from(class_dims or range(len(shape), -1, -1)))
    shape.insert(class_dim, classes)
    options = draw(_reductions) | draw(_torch_keywords)
    if not for_torch:
        options |= draw(_kernel_keywords)
    has_probabilities = draw(st.sampled_from([False, False, True]))
    if not has_probabilities and draw(st.booleans()):
        options["ignore_index"] = 1
    return LossCase(
        tuple(shape),
        class_dim,
        has_probabilities=has_probabilities,
        has_weight=draw(st.booleans()),
        options=options,
        seed=draw(seeds),
    )


@st.composite
def split_sizes(draw, length, most_pieces):
    """Draw the sizes of pieces that add up to ``length``. Any of them may be empty."""
    cut_count = draw(st.sampled_from(range(most_pieces)))
    cuts = sorted(draw(st.sampled_from(range(length + 1))) for _ in range(cut_count))
    return [end - start for start, end in zip([0, *cuts], [*cuts, length], strict=True)]


# The rest are for the token statistics and the divergences.

token_shapes = sometimes_empty(st.sampled_from([(7,), (2, 5), (2, 3, 4), (40,)]))
token_classes = st.sampled_from([3, 64, 301, 2100])


def field_lists(fewest):
    """Return a strategy for some of the token statistics, in any order."""
    counts = st.sampled_from(range(fewest, len(FIELDS) + 1))
    return st.builds(lambda fields, count: fields[:count], st.permutations(FIELDS), counts)


def _scale_and_cap(prefix=""):
    return {
        f"{prefix}logit_scale": [*[DEFAULT] * 4, 0.7, 1.5, -0.5],
        f"{prefix}softcap": [DEFAULT, DEFAULT, 6.0],
    }


statistics_options = keywords(
    temperature=[DEFAULT, 0.7, 0.8], shift=[DEFAULT, True], **_scale_and_cap()
)
divergence_options = st.builds(
    dict.__or__,
    _reductions,
    keywords(
        beta=[0, 1, 0.5, 0.1, 0.999],
        temperature=[1, 2.0],
        **_scale_and_cap(),
        **_scale_and_cap("teacher_"),
    ),
)
# None stands for no mask.
mask_dtypes = st.sampled_from([None, None, torch.bool, torch.int64, torch.int32])
