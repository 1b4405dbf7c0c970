"""Cuts the arguments of one call into chunks, one for each device."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from pydevsync import _tree
from pydevsync._collectives.operands import even_sizes
from pydevsync._errors import DeviceMismatch, describe
from pydevsync._migration import migrate
from pydevsync._parallel.hints import Replicated, Split, without_hints
from pydevsync._tree.kinds import kind_of

WHO = "DataParallel"
# transformers' Trainer passes this with one row for each device.
_PER_DEVICE_KEYWORD = "num_items_in_batch"


class Chunks(NamedTuple):
    args: list[tuple[Any, ...]]
    kwargs: list[dict[str, Any]]
    rows: list[int]
    hinted_dims: set[int]
    left_on_host: bool  # some tensor was not sent to its device


class _Kept:
    """Hides a tensor from ``migrate``."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def length_of(value: Any, dim: int) -> int | None:
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if isinstance(value, (Tensor, numpy.ndarray)) and -value.ndim <= dim < value.ndim:
        return value.shape[dim]
    return None


def parts_of(value: Any) -> Iterator[Any]:
    """The leaves, where a PackedSequence is one."""
    if isinstance(value, PackedSequence) or (kind := kind_of(type(value))) is None:
        yield value
    else:
        for child in kind.open(value)[0]:
            yield from parts_of(child)


def lengths_in(value: Any, dim: int) -> list[int | None]:
    arrays = (Tensor, numpy.ndarray, PackedSequence)
    return [length_of(part, dim) for part in parts_of(value) if isinstance(part, arrays)]


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or type(value) is tuple


def _candidates(value: Any, dim: int) -> Iterator[tuple[int, int]]:
    """Lengths that may be the batch's, each with its rank: a hint, then a tensor, then a list."""
    if isinstance(value, Split):
        inner, lengths = value.value, lengths_in(value.value, value.dim)
        by_item = len(set(lengths)) != 1 or (isinstance(inner, list) and value.dim == 0)
        lengths = [len(inner)] if by_item and _is_sequence(inner) else lengths
        yield from ((0, length) for length in lengths if length is not None)
    elif (length := length_of(value, dim)) is not None:
        yield 1, length
    elif (kind := kind_of(type(value))) is not None:
        ragged = len(set(lengths_in(value, dim))) > 1  # such items can only be samples
        if _is_sequence(value) and (ragged or (value and isinstance(value, list))):
            yield 1 if ragged else 2, len(value)
        for child in kind.open(value)[0]:
            yield from _candidates(child, dim)


def batch_length(arguments: Sequence[Any], dim: int) -> int:
    """What the first ``Split`` says, else the length of the first tensor or list."""
    found = [pair for value in arguments for pair in _candidates(value, dim)]
    return min(found, key=lambda pair: pair[0], default=(0, 1))[1]


def _lists_of_samples(arguments: Sequence[Any]) -> bool:
    """As for a detector: no bare tensor, and lists of one length, one of them not of tensors."""
    holders = [
        v for v in arguments if isinstance(v, Split) or lengths_in(v, 0) or (_is_sequence(v) and v)
    ]
    if len(holders) < 2 or not all(map(_is_sequence, holders)):
        return False
    return len(set(map(len, holders))) == 1 and any(not isinstance(v[0], Tensor) for v in holders)


def chunk_sizes(length: int, devices: int, as_torch: bool) -> list[int]:
    """No chunk is empty, unless the batch is."""
    if not as_torch or not length:
        return even_sizes(length, max(1, min(length, devices)))
    size = -(-length // devices)
    return [min(size, length - start) for start in range(0, length, size)]


class _Cutter:
    def __init__(self, rows: list[int], dim: int) -> None:
        self.rows, self.batch, self.dim = rows, sum(rows), dim
        ends = numpy.cumsum(rows).tolist()
        self.slices = [slice(end - size, end) for size, end in zip(rows, ends, strict=True)]
        self.hinted_dims: set[int] = set()
        self.pieces: dict[tuple[int, int], Sequence[Any]] = {}  # a tensor listed twice stays one

    def _cut_array(self, value: Any, dim: int) -> Sequence[Any]:
        if isinstance(value, PackedSequence):
            samples = unpack_sequence(value)
            return [pack_sequence(samples[part], enforce_sorted=False) for part in self.slices]
        if isinstance(value, Tensor) and value.is_sparse:
            index = torch.arange(self.batch, device=value.device)
            return [value.index_select(dim, index[part]) for part in self.slices]
        return [value[(slice(None),) * (dim % value.ndim) + (part,)] for part in self.slices]

    def _holds_samples(self, value: Any, dim: int, hinted: bool) -> bool:
        """Whether a list has an item for each row, rather than, say, a tensor for each layer."""
        if not _is_sequence(value) or len(value) != self.batch:
            return False
        if any(isinstance(item, (Split, Replicated)) for item in value):
            return False
        by_item = hinted and dim == 0 and isinstance(value, list)
        return by_item or set(lengths_in(value, dim)) != {self.batch}

    def cut(self, value: Any, dim: int, hinted: bool = False) -> Sequence[Any]:
        count = len(self.rows)
        if isinstance(value, Replicated):
            return [without_hints(value.value)] * count
        if isinstance(value, Split):
            self.hinted_dims.add(value.dim)
            if not lengths_in(value.value, 0) and not self._holds_samples(value.value, 0, True):
                raise self._misfit(value.value, value.dim)
            return self.cut(value.value, value.dim, True)
        if isinstance(value, (Tensor, numpy.ndarray, PackedSequence)):
            if length_of(value, dim) == self.batch:
                if (id(value), dim) not in self.pieces:
                    self.pieces[id(value), dim] = (
                        self._cut_array(value, dim) if count > 1 else [value]
                    )
                return self.pieces[id(value), dim]
            if hinted:
                raise self._misfit(value, dim)
        elif self._holds_samples(value, dim, hinted):
            return [value[part] for part in self.slices]
        elif (kind := kind_of(type(value))) is not None:
            children, keys = kind.open(value)
            columns = [self.cut(child, dim, hinted) for child in children]
            return [kind.close(value, keys, [c[i] for c in columns]) for i in range(count)]
        return [value] * count

    def _misfit(self, value: Any, dim: int) -> ValueError:
        return ValueError(
            f"{WHO}: Split(..., {dim}) holds {describe(value)}, but the batch has {self.batch}."
        )


def _place(chunk: Any, device: torch.device, stays: Callable[[Tensor], bool], own: bool) -> Any:
    """With ``own``, the chunk shares no tensor with another."""
    leaves, shape = _tree.flatten(chunk, WHO, "arguments")
    packed = [node.value for node in _tree.nodes_of(shape) if type(node.value) is PackedSequence]
    indices = {id(part) for sequence in packed for part in sequence}
    sent = [
        _Kept(v) if isinstance(v, Tensor) and stays(v) and id(v) not in indices else v
        for v in leaves
    ]
    if own:
        copies = {id(v): v.clone() for v in sent if isinstance(v, Tensor) and v.device == device}
        sent = [copies.get(id(leaf), leaf) for leaf in sent]
    placed = [v.tensor if isinstance(v, _Kept) else v for v in migrate(sent, device)]
    return _tree.unflatten(shape, placed)


def split_call(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    devices: Sequence[torch.device],
    dim: int,
    *,
    as_torch: bool,
    is_recurrent: bool,
    can_align: bool,
) -> Chunks:
    """Without ``can_align``, a tensor that was left on the CPU could not be fetched later."""
    # This also refuses a cyclic or endless nest, before anything recurses into it.
    leaves, shape = _tree.flatten(without_hints((args, kwargs)), WHO, "arguments")
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.is_meta:
            path = _tree.path_of(shape, index)
            name = ("args" if path.startswith("[0]") else "kwargs") + path[3:]
            raise DeviceMismatch(f"{WHO}: {name} is on the meta device, so it has no values.")
    kwargs, counts = dict(kwargs), None
    if length_of(kwargs.get(_PER_DEVICE_KEYWORD), 0) == len(devices):
        counts = kwargs.pop(_PER_DEVICE_KEYWORD)
    arguments = [*args, *kwargs.values()]
    by_item = _lists_of_samples(arguments)
    batch = (
        max(map(len, filter(_is_sequence, arguments))) if by_item else batch_length(arguments, dim)
    )
    cutter = _Cutter(chunk_sizes(batch, len(devices), as_torch), dim)

    def cut(value: Any) -> Sequence[Any]:
        if by_item and _is_sequence(value) and value:
            return [value[part] for part in cutter.slices]
        return cutter.cut(value, dim)

    cut_args, cut_kwargs = list(map(cut, args)), {key: cut(v) for key, v in kwargs.items()}
    if counts is not None:
        cut_kwargs[_PER_DEVICE_KEYWORD] = counts.split(1)

    # Packing a sequence needs its lengths on the CPU. They look like labels, so an integer vector
    # stays if the caller has moved other tensors and not this one, or if the model is recurrent.
    keeps_vectors = is_recurrent or (can_align and not all(tensor.is_cpu for tensor in tensors))

    def stays(tensor: Tensor) -> bool:
        integers = tensor.dtype in (torch.int32, torch.int64)
        return tensor.is_cpu and integers and tensor.dim() == 1 and keeps_vectors

    chunks = Chunks([], [], cutter.rows, cutter.hinted_dims, any(map(stays, tensors)))
    for index, device in enumerate(devices[: len(cutter.rows)]):
        chunk = tuple(c[index] for c in cut_args), {k: c[index] for k, c in cut_kwargs.items()}
        placed = _place(chunk, device, stays, own=device in devices[:index])
        chunks.args.append(placed[0])
        chunks.kwargs.append(placed[1])
    return chunks
