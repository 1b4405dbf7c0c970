"""Decides from shapes alone which arguments of a call are split, and into which sizes.

Nothing here reads a tensor's values. ``batch`` is always the batch's length.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pydevsync import _tree
from pydevsync._batches.hints import Replicated, Split
from pydevsync._batches.shapes import (
    ARRAY_TYPES,
    Array,
    has_dim,
    is_sequence,
    length_of,
    lengths_in,
)
from pydevsync._collectives.operands import even_sizes
from pydevsync._errors import describe
from pydevsync._tree.kinds import node_type_of

# A call's arguments by their paths, such as "args[0]" and "kwargs['mask']".
Arguments = Mapping[str, Any]
# For each path, the dimension to split along, or None to leave the value whole.
Dims = Mapping[str, int | None]
# The kind of value in which a possible length of the batch was found.
_LengthSource = Literal["hint", "array", "list"]


class SpecEntry(NamedTuple):
    """An array or a sequence among the arguments, and how it is split.

    Attributes:
        shape: That of an array. A sequence has one dimension, its count of items.
        dim: The dimension to split along. An array with None is replicated. A sequence with 0 is
            split into runs of items, and with None its items get entries of their own.
        reason: Why the rules chose ``dim``, for debugging.
        is_hinted: Whether a hint has decided, so that no trial may choose otherwise.
    """

    path: str
    shape: tuple[int, ...]
    is_sequence: bool
    dim: int | None
    reason: str
    is_hinted: bool = False


# One way to split a call: an entry for each array and sequence, in the order of the arguments.
SplitSpec = tuple[SpecEntry, ...]


class HintMismatch(ValueError):
    """A hint asks for a split that its value does not allow."""


def dims_of(spec: SplitSpec) -> dict[str, int | None]:
    """Return the dimension of each path, which is all that a later call needs of a spec."""
    return {entry.path: entry.dim for entry in spec}


def split_lengths(spec: Sequence[SpecEntry]) -> list[int]:
    """Return the length of each dimension that is split."""
    return [entry.shape[entry.dim] for entry in spec if entry.dim is not None]


def default_spec(arguments: Arguments, dim: int) -> SplitSpec:
    """Return the spec that holds unless a trial shows otherwise."""
    batch, overrides = default_batch(arguments, dim)
    return make_spec(arguments, dim=dim, batch=batch, overrides=overrides)


def make_spec(
    arguments: Arguments,
    *,
    dim: int,
    batch: int,
    overrides: Dims | None = None,
    as_torch: bool = False,
) -> SplitSpec:
    """Return the spec that splits whatever has the length ``batch`` along ``dim``.

    Args:
        overrides: The dimensions of some paths, in place of that rule. Hints still come first.
        as_torch: Split every tensor longer than 1 and no sequence, as torch's DataParallel does.

    Raises:
        HintMismatch: A hint does not fit the batch.
    """
    builder = _SpecBuilder(batch=batch, overrides=overrides or {}, as_torch=as_torch)
    for path, value in arguments.items():
        builder.visit(value, path, dim, is_hinted=False)
    return tuple(builder.entries)


@dataclasses.dataclass
class _SpecBuilder:
    """Walks the arguments for ``make_spec``, and collects their entries."""

    batch: int
    overrides: Dims
    as_torch: bool
    entries: list[SpecEntry] = dataclasses.field(default_factory=list)

    def visit(self, value: object, path: str, dim: int, *, is_hinted: bool) -> None:
        """Add the entries of a value, which ``is_hinted`` if it lies inside a ``Split``."""
        if isinstance(value, Replicated):
            self.entries.append(
                SpecEntry(
                    path, (), is_sequence=False, dim=None, reason="a hint says so", is_hinted=True
                )
            )
            return
        if isinstance(value, Split):
            first_new = len(self.entries)
            self.visit(value.value, path, value.dim, is_hinted=True)
            if not split_lengths(self.entries[first_new:]):
                raise self._mismatch(value.value, path, value.dim)
            return
        if isinstance(value, ARRAY_TYPES):
            self.entries.append(self._array_entry(value, path, dim, is_hinted=is_hinted))
            return
        node_type = node_type_of(type(value))
        if node_type is None:
            return
        if is_sequence(value):
            entry = self._sequence_entry(value, path, dim, is_hinted=is_hinted)
            self.entries.append(entry)
            if entry.dim is not None:
                return
        children, keys = node_type.flatten(value)
        for index, child in enumerate(children):
            self.visit(child, path + _tree.step_of(keys, index), dim, is_hinted=is_hinted)

    def _array_entry(self, array: Array, path: str, dim: int, *, is_hinted: bool) -> SpecEntry:
        length = length_of(array, dim)
        shape: tuple[int, ...]
        if isinstance(array, PackedSequence):
            shape = (int(array.batch_sizes[0]),)
            dim = 0
        else:
            shape = tuple(array.shape)

        def entry(split_dim: int | None, reason: str) -> SpecEntry:
            return SpecEntry(
                path, shape, is_sequence=False, dim=split_dim, reason=reason, is_hinted=is_hinted
            )

        if is_hinted:
            if length is None or not self._divides_among_samples(length):
                raise self._mismatch(array, path, dim)
            return entry(dim, "a hint says so")
        if path in self.overrides:
            override = self.overrides[path]
            if override is None or has_dim(shape, override):
                return entry(override, "it was chosen")
        if length == self.batch:
            return entry(dim, "it has the batch's length")
        if self.as_torch and length is not None and length > 1:
            return entry(dim, "torch splits every tensor")
        return entry(None, "it lacks the batch's length")

    def _sequence_entry(
        self, items: Sequence[object], path: str, dim: int, *, is_hinted: bool
    ) -> SpecEntry:
        has_hinted_items = any(isinstance(item, (Split, Replicated)) for item in items)

        def entry(split_dim: int | None, reason: str) -> SpecEntry:
            return SpecEntry(
                path,
                (len(items),),
                is_sequence=True,
                dim=split_dim,
                reason=reason,
                is_hinted=is_hinted or has_hinted_items,
            )

        if has_hinted_items:
            return entry(None, "its items have hints")
        if not is_hinted and path in self.overrides:
            return entry(None if self.overrides[path] is None else 0, "it was chosen")
        if not is_hinted and self.as_torch:
            return entry(None, "torch looks inside every sequence")
        if is_hinted and self._divides_among_samples(len(items)) and not lengths_in(items, dim):
            return entry(0, "a hint says so")
        if len(items) != self.batch:
            return entry(None, "it lacks the batch's length")
        if is_hinted and dim == 0 and isinstance(items, list):
            return entry(0, "a hint says so")
        if lengths_in(items, dim) == {self.batch}:
            return entry(None, "each of its arrays has the batch's length")
        return entry(0, "it has an item for each sample")

    def _divides_among_samples(self, length: int) -> bool:
        """Return whether that many rows are one for each sample, or an equal group for each."""
        return length == self.batch or (0 < self.batch < length and length % self.batch == 0)

    def _mismatch(self, value: object, path: str, dim: int) -> HintMismatch:
        return HintMismatch(
            f"{path} is to be cut along dimension {dim}, and holds {describe(value)}, but the "
            f"batch has {self.batch}."
        )


def default_batch(arguments: Arguments, dim: int) -> tuple[int, Dims]:
    """Return the batch's length as shapes suggest it, and the overrides that go with it.

    There are overrides only if the arguments are lists of samples, which must then all be split.
    """
    values = list(arguments.values())
    if not _are_lists_of_samples(values):
        return batch_length(values, dim), {}
    lists = {path: value for path, value in arguments.items() if is_sequence(value) and value}
    return max(map(len, lists.values())), dict.fromkeys(lists, 0)


def _are_lists_of_samples(values: Sequence[object]) -> bool:
    """Return whether the batch comes as lists of one length, as a detector's images and targets do.

    One of the lists must hold more than tensors, or they could be a tensor for each layer.
    """
    lists = []
    for value in values:
        if is_sequence(value) and len(value) > 0:
            lists.append(value)
        elif isinstance(value, Split) or lengths_in(value, 0):
            return False
    if len(lists) < 2 or len(set(map(len, lists))) > 1:
        return False
    return any(not isinstance(items[0], Tensor) for items in lists)


def batch_length(values: Sequence[object], dim: int) -> int:
    """Return the least length that a hint states, or else that of the first array or list, or 1."""
    lengths: dict[_LengthSource, list[int]] = {"hint": [], "array": [], "list": []}
    for value in values:
        for source, length in _possible_lengths(value, dim):
            lengths[source].append(length)
    if lengths["hint"]:
        return min(lengths["hint"])
    if lengths["array"]:
        return lengths["array"][0]
    if lengths["list"]:
        return lengths["list"][0]
    return 1


def _possible_lengths(value: object, dim: int) -> Iterator[tuple[_LengthSource, int]]:
    """Yield the lengths in a value that may be the batch's, each after its source."""
    if isinstance(value, Split):
        for hinted_length in _hinted_lengths(value):
            if hinted_length is not None:
                yield "hint", hinted_length
        return
    length = length_of(value, dim)
    if length is not None:
        yield "array", length
        return
    node_type = node_type_of(type(value))
    if node_type is None:
        return
    if is_sequence(value) and len(lengths_in(value, dim)) > 1:
        # Items of unequal lengths can only be samples, so this is as sure as an array's length.
        yield "array", len(value)
    elif isinstance(value, list) and value:
        yield "list", len(value)
    children, _ = node_type.flatten(value)
    for child in children:
        yield from _possible_lengths(child, dim)


def _hinted_lengths(hint: Split) -> set[int | None]:
    """Return the lengths that a hint splits: those of its arrays, or its count of items."""
    lengths = lengths_in(hint.value, hint.dim)
    is_split_by_item = len(lengths) != 1 or (isinstance(hint.value, list) and hint.dim == 0)
    if is_split_by_item and is_sequence(hint.value):
        return {len(hint.value)}
    return lengths


def sample_count(spec: SplitSpec) -> int:
    """Return into how many samples the split values divide, each with an equal group of rows.

    Values of unrelated lengths are separate batches, and then it is the length of the shortest.
    """
    lengths = split_lengths(spec)
    if not lengths:
        return 1
    common_divisor = math.gcd(*lengths)
    if common_divisor == 1 or min(lengths) == 0:
        return min(lengths)
    return common_divisor


def chunk_sizes(length: int, chunks: int, *, as_torch: bool) -> list[int]:
    """Divide a length into at most ``chunks`` sizes. No size is 0, unless the length is.

    With ``as_torch`` they are the sizes of ``Tensor.chunk``, and otherwise as even as possible.
    """
    if not as_torch or length == 0:
        return even_sizes(length, max(1, min(length, chunks)))
    size = (length + chunks - 1) // chunks
    return [min(size, length - start) for start in range(0, length, size)]


def sizes_by_length(spec: SplitSpec, sample_counts: Sequence[int]) -> dict[int, list[int]]:
    """Return the chunks' sizes for each length that is split, given their counts of samples.

    If those counts leave samples out, the chunks cover only the first rows.
    """
    all_samples = sample_count(spec)
    chunks = len(sample_counts)
    sizes = {}
    for length in split_lengths(spec):
        if all_samples > 0 and length % all_samples == 0:
            rows_per_sample = length // all_samples
            sizes[length] = [rows_per_sample * count for count in sample_counts]
        elif sum(sample_counts) < all_samples:
            sizes[length] = list(sample_counts)
        else:
            # A separate batch is split as torch would, unless that leaves a chunk without rows.
            sizes[length] = chunk_sizes(length, chunks, as_torch=True)
            if len(sizes[length]) != chunks:
                sizes[length] = even_sizes(length, chunks)
    return sizes


def layout_of(spec: SplitSpec, dim: int) -> tuple[object, ...]:
    """Return what two calls must share for one trial to serve both. Most sizes may differ."""
    entry_layouts = []
    for entry in spec:
        usual_dim = 0 if entry.is_sequence else dim
        ndim = len(entry.shape)
        # A length of 1 may be broadcast, and one of 0 shows nothing. All longer ones are alike.
        size_class = min(entry.shape[usual_dim], 2) if has_dim(entry.shape, usual_dim) else None
        entry_layouts.append((entry.path, ndim, entry.is_sequence, size_class))
    lengths = split_lengths(spec)
    are_one_batch = not lengths or math.gcd(*lengths) > 1
    return *entry_layouts, are_one_batch
