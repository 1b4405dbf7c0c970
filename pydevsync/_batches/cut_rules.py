"""Decides from shapes alone which parts of a call are cut. Nothing here reads a tensor's values."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pydevsync import _tree
from pydevsync._batches.hints import Replicated, Split
from pydevsync._batches.shapes import ARRAYS, is_sequence, length_of, lengths_in
from pydevsync._collectives.operands import even_sizes
from pydevsync._errors import describe
from pydevsync._tree.kinds import node_type_of

# A call's arguments by their paths, such as "args[0]" and "kwargs['mask']".
Arguments = Mapping[str, Any]
# For each path, the dimension to cut along, or None.
Dims = Mapping[str, int | None]


class Part(NamedTuple):
    """An array or a sequence among the arguments, and the decision about it.

    An array with no ``dim`` is replicated. A sequence with the ``dim`` 0 is cut into runs of items,
    and one with none is opened, so that its items are parts too.
    """

    path: str
    shape: tuple[int, ...]
    is_sequence: bool
    dim: int | None
    reason: str
    is_stated: bool = False


# One way to cut a call.
Reading = tuple[Part, ...]


class Misfit(ValueError):
    """A hint asks for a cut that its value does not allow."""


def dims_of(reading: Reading) -> dict[str, int | None]:
    return {part.path: part.dim for part in reading}


def cut_lengths(reading: Reading) -> list[int]:
    return [part.shape[part.dim] for part in reading if part.dim is not None]


def _stated_lengths(hint: Split) -> set[int | None]:
    lengths = lengths_in(hint.value, hint.dim)
    is_by_item = len(lengths) != 1 or (isinstance(hint.value, list) and hint.dim == 0)
    if is_by_item and is_sequence(hint.value):
        return {len(hint.value)}
    return lengths


def _possible_lengths(value: Any, dim: int) -> Iterator[tuple[str, int]]:
    """Yield the lengths that may be the batch's, each with the kind of value that has it."""
    if isinstance(value, Split):
        for stated in _stated_lengths(value):
            if stated is not None:
                yield "hint", stated
    elif (length := length_of(value, dim)) is not None:
        yield "array", length
    elif (kind := node_type_of(type(value))) is not None:
        if is_sequence(value) and len(lengths_in(value, dim)) > 1:
            yield "array", len(value)  # items of unequal lengths can only be samples
        elif isinstance(value, list) and value:
            yield "list", len(value)
        children, _ = kind.flatten(value)
        for child in children:
            yield from _possible_lengths(child, dim)


def batch_length(values: Sequence[Any], dim: int) -> int:
    """Return the least length that a hint states, or else that of the first array or list."""
    found: dict[str, list[int]] = {"hint": [], "array": [], "list": []}
    for value in values:
        for source, length in _possible_lengths(value, dim):
            found[source].append(length)
    if found["hint"]:
        return min(found["hint"])
    return (found["array"] or found["list"] or [1])[0]


def _are_lists_of_samples(values: Sequence[Any]) -> bool:
    """Whether, as for a detector, all are lists of one length, and one holds more than tensors."""
    holders = [
        value
        for value in values
        if isinstance(value, Split) or lengths_in(value, 0) or (is_sequence(value) and value)
    ]
    if len(holders) < 2 or not all(map(is_sequence, holders)):
        return False
    if len(set(map(len, holders))) > 1:
        return False
    return any(not isinstance(holder[0], Tensor) for holder in holders)


@dataclasses.dataclass
class _Reader:
    batch: int
    chosen: Dims
    as_torch: bool
    parts: list[Part] = dataclasses.field(default_factory=list)

    def visit(self, value: Any, path: str, dim: int, is_stated: bool) -> None:
        if isinstance(value, Replicated):
            self.parts.append(Part(path, (), False, None, "a hint says so", is_stated=True))
        elif isinstance(value, Split):
            known = len(self.parts)
            self.visit(value.value, path, value.dim, is_stated=True)
            if not cut_lengths(tuple(self.parts[known:])):
                raise self._misfit(value.value, path, value.dim)
        elif isinstance(value, ARRAYS):
            self.parts.append(self._array(value, path, dim, is_stated))
        elif (kind := node_type_of(type(value))) is not None:
            if is_sequence(value):
                part = self._sequence(value, path, dim, is_stated)
                self.parts.append(part)
                if part.dim is not None:
                    return
            children, keys = kind.flatten(value)
            for index, child in enumerate(children):
                self.visit(child, path + _tree.step_of(keys, index), dim, is_stated)

    def _misfit(self, value: object, path: str, dim: int) -> Misfit:
        return Misfit(
            f"{path} is to be cut along dimension {dim}, and holds {describe(value)}, but the "
            f"batch has {self.batch}."
        )

    def _fills_the_batch(self, length: int) -> bool:
        """Whether that many rows are one for each sample, or an equal group for each."""
        return length == self.batch or (0 < self.batch < length and length % self.batch == 0)

    def _array(self, value: Any, path: str, dim: int, is_stated: bool) -> Part:
        length = length_of(value, dim)
        if isinstance(value, PackedSequence):
            shape: tuple[int, ...] = (int(value.batch_sizes[0]),)
            dim = 0
        else:
            shape = tuple(value.shape)
        if is_stated:
            if length is None or not self._fills_the_batch(length):
                raise self._misfit(value, path, dim)
            return Part(path, shape, False, dim, "a hint says so", is_stated=True)
        if path in self.chosen:
            chosen = self.chosen[path]
            if chosen is None or -len(shape) <= chosen < len(shape):
                return Part(path, shape, False, chosen, "it was chosen")
        if length == self.batch:
            return Part(path, shape, False, dim, "it has the batch's length")
        if self.as_torch and length is not None and length > 1:
            return Part(path, shape, False, dim, "torch cuts every tensor")
        return Part(path, shape, False, None, "it lacks the batch's length")

    def _sequence(self, value: Any, path: str, dim: int, is_stated: bool) -> Part:
        def decided(is_cut: bool, reason: str) -> Part:
            return Part(path, (len(value),), True, 0 if is_cut else None, reason, is_stated)

        if any(isinstance(item, (Split, Replicated)) for item in value):
            return decided(False, "its items have hints")._replace(is_stated=True)
        if not is_stated and path in self.chosen:
            return decided(self.chosen[path] is not None, "it was chosen")
        if not is_stated and self.as_torch:
            return decided(False, "torch opens every sequence")
        if is_stated and self._fills_the_batch(len(value)) and not lengths_in(value, dim):
            return decided(True, "a hint says so")
        if len(value) != self.batch:
            return decided(False, "it lacks the batch's length")
        if is_stated and dim == 0 and isinstance(value, list):
            return decided(True, "a hint says so")
        if lengths_in(value, dim) == {self.batch}:
            return decided(False, "each of its arrays has the batch's length")
        return decided(True, "it has an item for each sample")


def read(
    arguments: Arguments,
    *,
    dim: int,
    batch: int,
    chosen: Dims | None = None,
    as_torch: bool = False,
) -> Reading:
    """Return the reading that cuts what has the batch's length, apart from the ``chosen`` paths.

    Raises:
        Misfit: A hint does not fit the batch.
    """
    reader = _Reader(batch, chosen or {}, as_torch)
    for path, value in arguments.items():
        reader.visit(value, path, dim, is_stated=False)
    return tuple(reader.parts)


def default_batch(arguments: Arguments, dim: int) -> tuple[int, Dims]:
    """Return the batch's length as shapes suggest it, and the lists that must then be cut."""
    values = list(arguments.values())
    if not _are_lists_of_samples(values):
        return batch_length(values, dim), {}
    lists = {path: value for path, value in arguments.items() if is_sequence(value) and value}
    return max(map(len, lists.values())), dict.fromkeys(lists, 0)


def default_reading(arguments: Arguments, dim: int) -> Reading:
    """Return the reading that holds unless a trial shows otherwise."""
    batch, chosen = default_batch(arguments, dim)
    return read(arguments, dim=dim, batch=batch, chosen=chosen)


def sample_count(reading: Reading) -> int:
    """Return into how many samples the cut parts divide, each with an equal group of its rows.

    Parts of unrelated lengths are separate batches, and then it is the length of the shortest.
    """
    lengths = cut_lengths(reading)
    if not lengths:
        return 1
    common = math.gcd(*lengths)
    if common == 1 or min(lengths) == 0:
        return min(lengths)
    return common


def chunk_sizes(length: int, chunks: int, *, as_torch: bool) -> list[int]:
    """Return at most ``chunks`` sizes. None is 0, unless the batch is empty."""
    if not as_torch or not length:
        return even_sizes(length, max(1, min(length, chunks)))
    size = -(-length // chunks)
    return [min(size, length - start) for start in range(0, length, size)]


def sizes_by_length(reading: Reading, samples: Sequence[int]) -> dict[int, list[int]]:
    """Return the sizes of the chunks for each length that is cut, given their counts of samples.

    If those counts leave samples out, the chunks cover only the first rows.
    """
    count = sample_count(reading)
    sizes = {}
    for length in cut_lengths(reading):
        if count and length % count == 0:
            sizes[length] = [length // count * each for each in samples]
        elif sum(samples) < count:
            sizes[length] = list(samples)
        else:
            sizes[length] = chunk_sizes(length, len(samples), as_torch=True)
            if len(sizes[length]) != len(samples):
                sizes[length] = even_sizes(length, len(samples))
    return sizes


def layout_of(reading: Reading, dim: int) -> tuple[object, ...]:
    """Return what two calls must share for one trial to serve both. Most sizes may differ."""

    def form(part: Part) -> tuple[object, ...]:
        axis = 0 if part.is_sequence else dim
        has_axis = -len(part.shape) <= axis < len(part.shape)
        # A length of 1 may be broadcast, and one of 0 shows nothing.
        size = min(part.shape[axis], 2) if has_axis else None
        return part.path, len(part.shape), part.is_sequence, size

    lengths = cut_lengths(reading)
    are_grouped = not lengths or math.gcd(*lengths) > 1
    return *map(form, reading), are_grouped
