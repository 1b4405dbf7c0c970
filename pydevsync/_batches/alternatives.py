"""Lists the split specs that a call's shapes allow, the likeliest first."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from pydevsync._batches import split_rules
from pydevsync._batches.shapes import has_dim
from pydevsync._batches.split_rules import Arguments, Dims, HintMismatch, SplitSpec

MAX_CANDIDATES = 24
MAX_NEIGHBOURS = 8
_MAX_BATCH_LENGTHS = 3
_MAX_CHANGES_AT_ONCE = 3
# Many changes give the same spec, so the search looks at this many for each that it may yield.
_LOOKS_PER_SPEC = 20

# A path, and another dimension to split it along, or None to leave it whole.
_Change = tuple[str, int | None]


def torch_spec(arguments: Arguments, dim: int) -> SplitSpec:
    """Return the spec of torch's DataParallel, except for tensors of length 1, which it breaks."""
    batch, _ = split_rules.default_batch(arguments, dim)
    return split_rules.make_spec(arguments, dim=dim, batch=batch, as_torch=True)


def candidate_specs(
    arguments: Arguments, dim: int, earlier_dims: Sequence[Dims] = ()
) -> Iterator[SplitSpec]:
    """Yield the specs to try, the default first.

    Args:
        earlier_dims: The dimensions that were right for other calls of the model.
    """
    return _distinct_specs(_all_candidates(arguments, dim, earlier_dims), limit=MAX_CANDIDATES)


def neighbouring_specs(arguments: Arguments, spec: SplitSpec, dim: int) -> Iterator[SplitSpec]:
    """Yield torch's spec, and those that differ from ``spec`` in one entry."""
    batch = split_rules.sample_count(spec)
    dims = split_rules.dims_of(spec)

    def spec_and_neighbours() -> Iterator[SplitSpec | None]:
        yield spec
        yield torch_spec(arguments, dim)
        for path, new_dim in _possible_changes(spec, dim=dim, batch=batch):
            yield _spec_with(arguments, {**dims, path: new_dim}, dim=dim, batch=batch)

    # The spec itself goes first only so that no neighbour repeats it.
    specs = _distinct_specs(spec_and_neighbours(), limit=MAX_NEIGHBOURS + 1)
    return itertools.islice(specs, 1, None)


def _all_candidates(
    arguments: Arguments, dim: int, earlier_dims: Sequence[Dims]
) -> Iterator[SplitSpec | None]:
    """Yield specs ever further from the default, with repeats, and None for those ruled out."""
    default = split_rules.default_spec(arguments, dim)
    default_batch, _ = split_rules.default_batch(arguments, dim)
    yield default
    for dims in earlier_dims:
        yield _spec_with(arguments, dims, dim=dim, batch=default_batch)
    yield torch_spec(arguments, dim)

    # Another argument may have the batch's length.
    changes_by_batch: dict[int, list[_Change]] = {}
    for batch in _possible_batch_lengths(default, dim=dim, default_batch=default_batch):
        spec = _spec_with(arguments, {}, dim=dim, batch=batch)
        if spec is not None:
            changes_by_batch[batch] = _possible_changes(spec, dim=dim, batch=batch)
            yield spec

    # Everything that can be split along the usual dimension may have to be.
    for batch, changes in changes_by_batch.items():
        all_splits = {path: new_dim for path, new_dim in changes if new_dim in (0, dim)}
        yield _spec_with(arguments, all_splits, dim=dim, batch=batch)

    for count in range(1, _MAX_CHANGES_AT_ONCE + 1):
        for batch, changes in changes_by_batch.items():
            for combination in itertools.combinations(changes, count):
                yield _spec_with(arguments, dict(combination), dim=dim, batch=batch)


def _spec_with(arguments: Arguments, overrides: Dims, *, dim: int, batch: int) -> SplitSpec | None:
    """Return the spec with these overrides, or None if a hint rules it out."""
    try:
        return split_rules.make_spec(arguments, dim=dim, batch=batch, overrides=overrides)
    except HintMismatch:
        return None


def _distinct_specs(specs: Iterable[SplitSpec | None], *, limit: int) -> Iterator[SplitSpec]:
    """Yield up to ``limit`` of the specs, without repeats and without those that split nothing."""
    allowed = (spec for spec in specs if spec is not None)
    seen_dims = []
    for spec in itertools.islice(allowed, _LOOKS_PER_SPEC * limit):
        dims = split_rules.dims_of(spec)
        if dims not in seen_dims and split_rules.split_lengths(spec):
            seen_dims.append(dims)
            yield spec
        if len(seen_dims) == limit:
            return


def _possible_changes(spec: SplitSpec, *, dim: int, batch: int) -> list[_Change]:
    """Return each change of one entry that its shape allows.

    The last entries come first, since the rules are least sure of them.
    """
    changes: list[_Change] = []
    for entry in reversed(spec):
        ndim = len(entry.shape)
        if entry.is_hinted or ndim == 0:
            continue
        if entry.dim is not None:
            changes.append((entry.path, None))
        usual_dim = 0 if entry.is_sequence else dim
        for new_dim, length in enumerate(entry.shape):
            is_usual = new_dim in (usual_dim, usual_dim + ndim)
            has_row_groups = is_usual and 1 < batch < length and length % batch == 0
            is_split_there = entry.dim in (new_dim, new_dim - ndim)
            if (length == batch or has_row_groups) and not is_split_there:
                changes.append((entry.path, new_dim))
    return changes


def _possible_batch_lengths(spec: SplitSpec, *, dim: int, default_batch: int) -> list[int]:
    """Return the first few lengths among the arguments that could be the batch's."""
    lengths = [default_batch]
    for index, entry in enumerate(spec):
        if entry.is_sequence:
            # A list of one item may be a last, short batch only if it comes first.
            min_length = 1 if index == 0 else 2
            if entry.shape[0] >= min_length:
                lengths.append(entry.shape[0])
        elif has_dim(entry.shape, dim) and entry.shape[dim] > 1:
            lengths.append(entry.shape[dim])
    distinct_lengths = list(dict.fromkeys(lengths))
    return distinct_lengths[:_MAX_BATCH_LENGTHS]
