"""Lists the other readings that a call's shapes allow, the likeliest first."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

from pydevsync._batches import cut_rules
from pydevsync._batches.cut_rules import Arguments, Dims, Misfit, Reading

MAX_READINGS = 24
MAX_NEIGHBOURS = 8
_MAX_BATCH_LENGTHS = 3

Change = tuple[str, int | None]


def _changes(reading: Reading, *, dim: int, batch: int) -> list[Change]:
    """Return each other decision that one part allows. The last parts, least sure, come first."""
    changes: list[Change] = []
    for part in reversed(reading):
        rank = len(part.shape)
        if part.is_stated or not rank:
            continue
        if part.dim is not None:
            changes.append((part.path, None))
        usual = 0 if part.is_sequence else dim
        for axis, length in enumerate(part.shape):
            is_usual = axis in (usual, usual + rank)
            has_groups = is_usual and 1 < batch < length and length % batch == 0
            is_cut_there = part.dim in (axis, axis - rank)
            if (length == batch or has_groups) and not is_cut_there:
                changes.append((part.path, axis))
    return changes


def _batch_lengths(reading: Reading, *, dim: int, first: int) -> list[int]:
    lengths = [first]
    for part in reading:
        # A list of one item may be a last, short batch only if it comes first.
        if part.is_sequence and part.shape[0] > (0 if part is reading[0] else 1):
            lengths.append(part.shape[0])
        elif -len(part.shape) <= dim < len(part.shape) and part.shape[dim] > 1:
            lengths.append(part.shape[dim])
    return list(dict.fromkeys(lengths))[:_MAX_BATCH_LENGTHS]


def _distinct(readings: Iterable[Reading], limit: int) -> Iterator[Reading]:
    seen = []
    for reading in itertools.islice(readings, 20 * limit):
        dims = cut_rules.dims_of(reading)
        if dims not in seen and cut_rules.cut_lengths(reading):
            seen.append(dims)
            yield reading
        if len(seen) == limit:
            return


def _changed(arguments: Arguments, *, dim: int, batch: int, chosen: Dims) -> Iterator[Reading]:
    """Yield that reading, unless a hint rules it out."""
    with contextlib.suppress(Misfit):
        yield cut_rules.read(arguments, dim=dim, batch=batch, chosen=chosen)


def torch_reading(arguments: Arguments, dim: int) -> Reading:
    """Return the reading of torch's DataParallel, but for tensors of length 1, which it breaks."""
    batch, _ = cut_rules.default_batch(arguments, dim)
    return cut_rules.read(arguments, dim=dim, batch=batch, as_torch=True)


def _all_readings(arguments: Arguments, dim: int, earlier: Sequence[Dims]) -> Iterator[Reading]:
    default = cut_rules.default_reading(arguments, dim)
    first, _ = cut_rules.default_batch(arguments, dim)
    yield default
    for dims in earlier:
        yield from _changed(arguments, dim=dim, batch=first, chosen=dims)
    yield torch_reading(arguments, dim)
    changes = {}
    for batch in _batch_lengths(default, dim=dim, first=first):
        for base in _changed(arguments, dim=dim, batch=batch, chosen={}):
            changes[batch] = _changes(base, dim=dim, batch=batch)
            yield base
    for batch, possible in changes.items():
        more_cuts = {path: axis for path, axis in possible if axis in (0, dim)}
        yield from _changed(arguments, dim=dim, batch=batch, chosen=more_cuts)
    for count in (1, 2, 3):
        for batch, possible in changes.items():
            for chosen in itertools.combinations(possible, count):
                yield from _changed(arguments, dim=dim, batch=batch, chosen=dict(chosen))


def readings(arguments: Arguments, dim: int, earlier: Sequence[Dims] = ()) -> Iterator[Reading]:
    """Yield the readings to try, the default first. ``earlier`` ones served other calls."""
    return _distinct(_all_readings(arguments, dim, earlier), MAX_READINGS)


def neighbours(arguments: Arguments, reading: Reading, dim: int) -> Iterator[Reading]:
    """Yield torch's reading, and those that differ from ``reading`` in one part."""
    batch = cut_rules.sample_count(reading)
    dims = cut_rules.dims_of(reading)

    def all_neighbours() -> Iterator[Reading]:
        yield reading
        yield torch_reading(arguments, dim)
        for path, axis in _changes(reading, dim=dim, batch=batch):
            yield from _changed(arguments, dim=dim, batch=batch, chosen={**dims, path: axis})

    return itertools.islice(_distinct(all_neighbours(), MAX_NEIGHBOURS + 1), 1, None)
