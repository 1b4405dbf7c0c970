"""The only file that takes a tensor's address, with the checks that make that safe.

An address keeps nothing alive: the caller holds the tensor until the kernel has been queued.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import layouts
from pydevsync._backends.interface import Tensors
from pydevsync._errors import describe

# DType in csrc/common/dtypes.h, and kMaxRowDims in csrc/common/views.h.
DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}
MAX_ROW_DIMS = 8

Fact = TypeVar("Fact")
View = tuple[int, int, tuple[int, ...]]
# Addresses, codes and (index, width, pitch) of slices: SideArgs in csrc/common/bulk_arguments.h.
Side = tuple[list[int], list[int], list[tuple[int, int, int]]]
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_CODES = {dtype: DTYPE_CODES.get(dtype, -dtype.itemsize) for dtype in _DTYPES}
_QUANTIZED = {dtype for dtype in _DTYPES if str(dtype).startswith(("torch.qint", "torch.quint"))}
_COMPLEX = {dtype for dtype in _DTYPES if dtype.is_complex}
# From this many tensors on, one native call allocates faster than a call of torch for each.
_MANY = 4
# A freed tensor's address is its offset from null, and no tensor is this large.
_LARGEST_OFFSET = 1 << 40


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor is one strided array, with no class of its own to give it a meaning."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def check_allocated(tensor: Tensor) -> None:
    """Raise if a plain tensor has a shape but no memory, as an offloaded weight has."""
    if not (tensor.data_ptr() and tensor.untyped_storage().nbytes()) and tensor.numel():
        raise RuntimeError(
            f"pydevsync: {describe(tensor)} has no memory behind it. It was offloaded or freed, "
            "and must be loaded before it is used."
        )


def address(tensor: Tensor, device: torch.device) -> int:
    """Where the values are, for a kernel that runs on ``device``."""
    if tensor.device != device or not is_dense(tensor) or tensor.is_neg() or tensor.is_conj():
        raise RuntimeError(f"pydevsync: a kernel on {device} cannot read {describe(tensor)}.")
    check_allocated(tensor)
    return tensor.data_ptr()


def new_address(tensor: Tensor) -> int:
    """Return the address of a tensor that the caller has just allocated, which needs no check."""
    return tensor.data_ptr()


def materialized_address(tensor: Tensor) -> int:
    """Return the address of a tensor that is known to be plain, and to hold its values."""
    start = tensor.data_ptr()
    # A tensor whose storage was freed has only its offset for an address.
    if start <= 16 * tensor.storage_offset():
        check_allocated(tensor)
    return start


def lies_at(tensor: Tensor, start: int, count: int) -> bool:
    """Whether a tensor is ``count`` adjacent values at this address."""
    return tensor.data_ptr() == start and tensor.numel() == count and tensor.is_contiguous()


def array(tensor: Tensor | None, device: torch.device, dtype: torch.dtype, count: int) -> int:
    """The address of exactly ``count`` adjacent values, or 0 for None."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype or tensor.numel() != count or not tensor.is_contiguous():
        raise RuntimeError(
            f"pydevsync: a kernel needs {count} adjacent values of {dtype}, not {describe(tensor)}."
        )
    return address(tensor, device)


def view(tensor: Tensor, like: Tensor) -> View:
    """The address, dtype and strides of a floating tensor with the shape and device of ``like``."""
    if tensor.shape != like.shape:
        raise RuntimeError(f"pydevsync: {describe(tensor)} does not match {describe(like)}.")
    return address(tensor, like.device), DTYPE_CODES[tensor.dtype], tensor.stride()


def has_one_address_each(tensor: Tensor) -> bool:
    """Whether no two elements share memory, as they do after ``expand``."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


def share_storage(tensors: Tensors) -> bool:
    """Whether writing to one of these plain tensors might change another, or its version."""
    extents: dict[torch.device, list[tuple[int, int]]] = {}
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage.nbytes():
            start = storage.data_ptr()
            extents.setdefault(tensor.device, []).append((start, start + storage.nbytes()))
    for on_device in extents.values():
        for (_, end), (next_start, _) in itertools.pairwise(sorted(on_device)):
            if next_start < end:
                return True
    return False


def holds_its_values(tensor: Tensor) -> bool:
    """Whether a real tensor of a plain type has memory that a kernel can read as it is."""
    return not (
        tensor.is_neg()
        or tensor.is_meta
        or _torch_private.is_zero_tensor(tensor)
        or _torch_private.is_batched_gradient(tensor)
        or _torch_private.is_wrapped_by_transform(tensor)
    )


def is_materialized(value: Any) -> bool:
    """Whether a value is a plain tensor that holds its values."""
    return is_dense(value) and holds_its_values(value)


def in_memory(tensor: Tensor) -> Tensor:
    """An ordinary tensor with the values of a plain one."""
    if _torch_private.is_zero_tensor(tensor):
        return torch.zeros_like(tensor)
    return tensor.resolve_conj().resolve_neg()


def order_of(tensor: Tensor) -> list[int]:
    """The dimensions, from outermost to innermost in memory."""
    return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)


def lie_alike(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape are both without gaps, and in the same order."""
    if a.is_contiguous() and b.is_contiguous():
        return True
    return a.stride() == b.stride() and a.permute(order_of(a)).is_contiguous()


def laid_like(model: Tensor, tensor: Tensor) -> Tensor:
    """Return ``tensor``, or a copy on its device, that lies as a model without gaps does."""
    if lie_alike(model, tensor):
        return tensor
    return torch.empty_like(model, device=tensor.device).copy_(tensor)


# The rest work on whole lists, natively or through map(): a Python loop would cost more than the
# kernels do.


class TensorList(list[Tensor]):
    """Tensors that nothing changes during one call, so that each fact about them is read once."""

    __slots__ = ("metadata",)

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.extend(tensors)
        self.metadata = layouts.read(self)


def _fact(read: Callable[[Any], Fact]) -> Callable[[Any], Fact]:
    """The caller must not change what it gets."""
    name = read.__name__

    def remembered(tensors: Any) -> Fact:
        if type(tensors) is not TensorList:
            return read(tensors)
        facts = tensors.metadata
        if name not in facts:
            facts[name] = read(tensors)
        return facts[name]

    return remembered


def empty_like(
    models: Tensors, places: Sequence[torch.device], types: Sequence[torch.dtype] | None
) -> TensorList:
    """A new tensor for each model, on its place and of its type, or else the model's."""
    types = types or dtypes(models)
    made = None
    if len(models) >= _MANY and places.count(places[0]) == len(places) and are_contiguous(models):
        made = layouts.allocate_like(list(models), types, places[0])
    if made is None:
        triples = zip(models, places, types, strict=True)
        made = [torch.empty_like(model, device=to, dtype=dtype) for model, to, dtype in triples]
    row = TensorList(made)
    if type(models) is TensorList and "shapes" in models.metadata:
        row.metadata["shapes"] = models.metadata["shapes"]
    return row


@_fact
def devices(tensors: Tensors) -> list[torch.device]:
    return list(map(operator.attrgetter("device"), tensors))


@_fact
def dtypes(tensors: Tensors) -> list[torch.dtype]:
    return list(map(operator.attrgetter("dtype"), tensors))


@_fact
def shapes(tensors: Tensors) -> list[torch.Size]:
    return list(map(operator.attrgetter("shape"), tensors))


@_fact
def counts(tensors: Tensors) -> list[int]:
    return list(map(Tensor.numel, tensors))


@_fact
def shape_key(tensors: Tensors) -> bytes | None:
    """Return bytes that are equal for two lists just if their shapes are. Few lists have them."""
    return None


def are_alike(tensors: Tensors, others: Tensors) -> bool:
    """Return whether two lists have the same dtypes and shapes."""
    if dtypes(tensors) != dtypes(others):
        return False
    if shape_key(tensors) is None or shape_key(others) is None:
        return shapes(tensors) == shapes(others)
    return shape_key(tensors) == shape_key(others)


@_fact
def sizes_in_bytes(tensors: Tensors) -> list[int]:
    return list(map(operator.attrgetter("nbytes"), tensors))


@_fact
def codes(tensors: Tensors) -> list[int]:
    return codes_of(dtypes(tensors))


def codes_of(types: Sequence[torch.dtype]) -> list[int]:
    return list(map(_CODES.__getitem__, types))


@_fact
def any_requires_grad(tensors: Tensors) -> bool:
    return any(map(operator.attrgetter("requires_grad"), tensors))


@_fact
def are_contiguous(tensors: Tensors) -> bool:
    return all(map(Tensor.is_contiguous, tensors))


@_fact
def are_base_tensors(values: Sequence[object]) -> bool:
    return _PLAIN_TYPES.issuperset(map(type, values))


@_fact
def are_strided_arrays(tensors: Tensors) -> bool:
    """Return whether all are plain, and none is a zero tensor."""
    return (
        are_base_tensors(tensors)
        and {torch.strided}.issuperset(map(operator.attrgetter("layout"), tensors))
        and not any(map(operator.attrgetter("is_nested"), tensors))
        and not any(map(_torch_private.is_zero_tensor, tensors))
        and _QUANTIZED.isdisjoint(dtypes(tensors))
    )


@_fact
def are_materialized(tensors: Tensors) -> bool:
    """Whether all are plain, and their memory holds their values as they read."""
    if not are_strided_arrays(tensors):
        return False
    with _torch_private.without_function_modes():
        if any(map(Tensor.is_neg, tensors)):
            return False
        return _COMPLEX.isdisjoint(dtypes(tensors)) or not any(map(Tensor.is_conj, tensors))


@_fact
def unchecked_addresses(tensors: Tensors) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


@_fact
def addresses(tensors: Tensors) -> list[int]:
    """Of ordinary tensors."""
    found = unchecked_addresses(tensors)
    if min(found) < _LARGEST_OFFSET:
        furthest = 16 * max(map(Tensor.storage_offset, tensors))
        for tensor, start in zip(tensors, found, strict=True) if min(found) <= furthest else ():
            if start <= furthest:
                address(tensor, tensor.device)
    return found


@_fact
def _extents(tensors: Tensors) -> list[tuple[int, int, int]]:
    """Return the first and last address and the index of each tensor with elements, in order."""
    spans = sizes_in_bytes(tensors)
    if not are_contiguous(tensors):
        spans = list(map(_span, tensors))
    starts = unchecked_addresses(tensors)
    extents = zip(starts, map(operator.add, starts, spans), itertools.count())
    return sorted(itertools.compress(extents, counts(tensors)))


def _span(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def first_overlapping(tensors: Tensors) -> int:
    """Return the index of one of these tensors without gaps that overlaps another, or -1."""
    ends: dict[torch.device, int] = {}
    places = devices(tensors)
    for start, end, index in _extents(tensors):
        if start < ends.get(places[index], 0):
            return index
        ends[places[index]] = end
    return -1


def may_overlap(tensors: Tensors, others: Tensors) -> bool:
    """Return whether the addresses of a tensor in one list may be among those of the other."""
    extents = iter(_extents(tensors))
    start = end = 0
    for other_start, other_end, _ in _extents(others):
        while end <= other_start:
            start, end, index = next(extents, (0, 0, -1))
            if index < 0:
                return False
        if start < other_end:
            return True
    return False


def _runs(tensor: Tensor) -> tuple[int, int] | None:
    """The width and pitch, if the tensor is equal runs at equal distances."""
    levels = [[1, 1]]
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if stride == levels[-1][0] * levels[-1][1]:
            levels[-1][0] *= size
        elif size > 1:
            levels.append([size, stride])
    return (levels[0][0], levels[1][1]) if len(levels) == 2 and levels[0][0] >= 4 else None


def side(tensors: Tensors) -> tuple[Side, list[int]]:
    """Ordinary tensors as one side of a copy, and the indices of those with other strides."""
    slices, awkward = [], []
    for index, tensor in () if are_contiguous(tensors) else enumerate(tensors):
        if tensor.is_contiguous():
            continue
        if runs := _runs(tensor):
            slices.append((index, *runs))
        else:
            awkward.append(index)
    return (addresses(tensors), codes(tensors), slices), awkward
