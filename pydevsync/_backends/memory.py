"""The only file that takes a tensor's address, with the checks that make that safe.

An address keeps nothing alive: the caller holds the tensor until the kernel has been queued.

Three terms are used throughout the package:

- A *dense* tensor is one strided array. It is not sparse, nested or quantized, and its class is
  ``Tensor`` or ``Parameter``.
- A *materialized* tensor is a dense one whose memory holds its values as they read. So it has no
  lazy negation or conjugation, and is no zero tensor.
- A tensor has no *gaps* if it is contiguous in some order of its dimensions.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import layouts
from pydevsync._backends.arguments import Address, DtypeCode, PitchedArgs, SideArgs, ViewArgs
from pydevsync._backends.interface import Tensors
from pydevsync._errors import describe

# DType in csrc/common/dtypes.h, and kMaxRowDims in csrc/common/views.h.
DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}
MAX_ROW_DIMS = 8

_BASE_TYPES = frozenset((Tensor, torch.nn.Parameter))
_ALL_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_QUANTIZED_DTYPES = {
    dtype for dtype in _ALL_DTYPES if str(dtype).startswith(("torch.qint", "torch.quint"))
}
_COMPLEX_DTYPES = {dtype for dtype in _ALL_DTYPES if dtype.is_complex}
# The kernels can only copy the other dtypes. The code of one of those is its item size, negated.
_ALL_DTYPE_CODES = {dtype: DTYPE_CODES.get(dtype, -dtype.itemsize) for dtype in _ALL_DTYPES}

# From this many tensors on, one native call allocates faster than a call of torch for each.
_MIN_TENSORS_TO_ALLOCATE_NATIVELY = 4
# A tensor whose runs of adjacent elements are shorter than this is left to torch's copy.
_MIN_RUN_ELEMENTS = 4
# Once a tensor's storage has been freed, its address is just its storage offset in bytes. The first
# number bounds that for a given offset in elements, and the second for any tensor.
_MAX_ITEMSIZE = 16
_MAX_OFFSET_BYTES = 1 << 40


def is_dense(tensor: Tensor) -> bool:
    """Return whether a tensor is one strided array, with no subclass to give it another meaning."""
    return (
        type(tensor) in _BASE_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def check_allocated(tensor: Tensor) -> None:
    """Raise if a dense tensor has a shape but no memory, as an offloaded weight has."""
    has_memory = tensor.data_ptr() and tensor.untyped_storage().nbytes()
    if not has_memory and tensor.numel():
        raise RuntimeError(
            f"pydevsync: {describe(tensor)} has no memory behind it. It was offloaded or freed, "
            "and must be loaded before it is used."
        )


def address(tensor: Tensor, device: torch.device) -> Address:
    """Return a tensor's address, or raise if a kernel that runs on ``device`` cannot read it."""
    if tensor.device != device or not is_dense(tensor) or tensor.is_neg() or tensor.is_conj():
        raise RuntimeError(f"pydevsync: a kernel on {device} cannot read {describe(tensor)}.")
    check_allocated(tensor)
    return tensor.data_ptr()


def new_address(tensor: Tensor) -> Address:
    """Return the address of a tensor that the caller has just allocated, which needs no check."""
    return tensor.data_ptr()


def materialized_address(tensor: Tensor) -> Address:
    """Return the address of a tensor that is known to be materialized, or raise if it was freed."""
    start = tensor.data_ptr()
    may_be_freed = start <= _MAX_ITEMSIZE * tensor.storage_offset()
    if may_be_freed:
        check_allocated(tensor)
    return start


def is_array_at(tensor: Tensor, start: Address, count: int) -> bool:
    """Return whether a tensor is ``count`` adjacent values at this address."""
    return tensor.data_ptr() == start and tensor.numel() == count and tensor.is_contiguous()


def array_address(
    tensor: Tensor | None, device: torch.device, dtype: torch.dtype, count: int
) -> Address:
    """Return the address of a tensor that must be ``count`` adjacent values, or 0 for None."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype or tensor.numel() != count or not tensor.is_contiguous():
        raise RuntimeError(
            f"pydevsync: a kernel needs {count} adjacent values of {dtype}, not {describe(tensor)}."
        )
    return address(tensor, device)


def view_args(tensor: Tensor, like: Tensor) -> ViewArgs:
    """Describe to a kernel a floating tensor that must have the shape and device of ``like``."""
    if tensor.shape != like.shape:
        raise RuntimeError(f"pydevsync: {describe(tensor)} does not match {describe(like)}.")
    return address(tensor, like.device), DTYPE_CODES[tensor.dtype], tensor.stride()


def has_one_address_each(tensor: Tensor) -> bool:
    """Return whether no two elements share memory, as they do after ``expand``."""
    last_offset = 0  # of an element within the dimensions that have been seen
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= last_offset:
            return False
        last_offset += stride * (size - 1)
    return True


def _address_space(tensor: Tensor) -> Hashable:
    """Return a key that is equal for two tensors if their addresses can be compared.

    On Apple's GPUs a storage's address is only the handle of a Metal buffer, and says nothing of
    where its bytes are. So each storage there is a space of its own.
    """
    if tensor.is_mps:
        return tensor.device, tensor.untyped_storage().data_ptr()
    return tensor.device


def share_storage(tensors: Tensors) -> bool:
    """Return whether writing to one of these dense tensors might change another, or its version."""
    ranges_by_space: dict[Hashable, list[tuple[Address, Address]]] = {}
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage.nbytes():
            start = storage.data_ptr()
            ranges = ranges_by_space.setdefault(_address_space(tensor), [])
            ranges.append((start, start + storage.nbytes()))
    for ranges in ranges_by_space.values():
        for (_, end), (next_start, _) in itertools.pairwise(sorted(ranges)):
            if next_start < end:
                return True
    return False


def holds_its_values(tensor: Tensor) -> bool:
    """Return whether a dense tensor of a real dtype has memory that a kernel can read as it is."""
    return not (
        tensor.is_neg()
        or tensor.is_meta
        or _torch_private.is_zero_tensor(tensor)
        or _torch_private.is_batched_gradient(tensor)
        or _torch_private.is_wrapped_by_transform(tensor)
    )


def is_materialized(value: Any) -> bool:
    """Return whether a value is a dense tensor whose memory holds its values."""
    return is_dense(value) and holds_its_values(value)


def materialize(tensor: Tensor) -> Tensor:
    """Return a materialized tensor with the values of a dense one, which may be that tensor."""
    if _torch_private.is_zero_tensor(tensor):
        return torch.zeros_like(tensor)
    return tensor.resolve_conj().resolve_neg()


def dim_order(tensor: Tensor) -> list[int]:
    """Return a tensor's dimensions, from the outermost in memory to the innermost."""
    return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)


def has_no_gaps(tensor: Tensor) -> bool:
    """Return whether a tensor fills one stretch of memory, with its dimensions in any order."""
    return tensor.is_contiguous() or tensor.permute(dim_order(tensor)).is_contiguous()


def have_same_order(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors of one shape have no gaps, and their elements in the same order.

    One can then be copied to the other as a single run of bytes.
    """
    if first.is_contiguous() and second.is_contiguous():
        return True
    return first.stride() == second.stride() and has_no_gaps(first)


def with_strides_of(template: Tensor, tensor: Tensor) -> Tensor:
    """Return ``tensor``, or a copy on its device, with the strides of a template without gaps."""
    if have_same_order(template, tensor):
        return tensor
    return torch.empty_like(template, device=tensor.device).copy_(tensor)


# The rest work on whole lists, natively or through map(): a Python loop would cost more than the
# kernels do.

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class TensorList(list[Tensor]):
    """A list of tensors that caches its metadata. Neither it nor its tensors may be changed.

    Attributes:
        metadata: The results of the functions below that have ``@_cached``, by their names.
    """

    __slots__ = ("metadata",)

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.extend(tensors)
        self.metadata = layouts.read(self)


def _cached(compute: Callable[[Sequence[_Item]], _Result]) -> Callable[[Sequence[_Item]], _Result]:
    """Make a function of a list compute its result only once for a ``TensorList``.

    The result is then shared, so the function's callers must not change it.
    """
    name = compute.__name__

    def look_up(tensors: Sequence[_Item]) -> _Result:
        metadata = tensors.metadata if type(tensors) is TensorList else None
        if metadata is None:
            return compute(tensors)
        if name not in metadata:
            metadata[name] = compute(tensors)
        return metadata[name]

    return look_up


def empty_like(
    templates: Tensors,
    new_devices: Sequence[torch.device],
    new_dtypes: Sequence[torch.dtype] | None,
) -> TensorList:
    """Return an uninitialized tensor like each template, with the device and dtype given for it.

    Without ``new_dtypes``, each has the dtype of its template.
    """
    if not new_dtypes:
        new_dtypes = dtypes(templates)
    tensors = None
    if (
        len(templates) >= _MIN_TENSORS_TO_ALLOCATE_NATIVELY
        and new_devices.count(new_devices[0]) == len(new_devices)
        and are_contiguous(templates)
    ):
        tensors = layouts.allocate_like(list(templates), new_dtypes, new_devices[0])
    if tensors is None:
        tensors = [
            torch.empty_like(template, device=device, dtype=dtype)
            for template, device, dtype in zip(templates, new_devices, new_dtypes, strict=True)
        ]
    results = TensorList(tensors)
    if type(templates) is TensorList and "shapes" in templates.metadata:
        results.metadata["shapes"] = templates.metadata["shapes"]
    return results


@_cached
def devices(tensors: Tensors) -> list[torch.device]:
    return list(map(operator.attrgetter("device"), tensors))


@_cached
def dtypes(tensors: Tensors) -> list[torch.dtype]:
    return list(map(operator.attrgetter("dtype"), tensors))


@_cached
def shapes(tensors: Tensors) -> list[torch.Size]:
    return list(map(operator.attrgetter("shape"), tensors))


@_cached
def counts(tensors: Tensors) -> list[int]:
    """Return the number of elements in each tensor."""
    return list(map(Tensor.numel, tensors))


@_cached
def shape_key(tensors: Tensors) -> bytes | None:
    """Return bytes that are equal for two lists exactly if their shapes are, or None.

    Only ``layouts.read`` computes a key, and puts it in the cache. Every other list has none.
    """
    return None


def are_alike(tensors: Tensors, others: Tensors) -> bool:
    """Return whether two lists have the same dtypes and shapes."""
    if dtypes(tensors) != dtypes(others):
        return False
    if shape_key(tensors) is None or shape_key(others) is None:
        return shapes(tensors) == shapes(others)
    return shape_key(tensors) == shape_key(others)


@_cached
def sizes_in_bytes(tensors: Tensors) -> list[int]:
    return list(map(operator.attrgetter("nbytes"), tensors))


@_cached
def dtype_codes(tensors: Tensors) -> list[DtypeCode]:
    """Return the code of each tensor's dtype, as ``encode_dtypes`` does."""
    return encode_dtypes(dtypes(tensors))


def encode_dtypes(torch_dtypes: Sequence[torch.dtype]) -> list[DtypeCode]:
    """Return the kernels' code for each dtype. It is negative for one that they can only copy."""
    return list(map(_ALL_DTYPE_CODES.__getitem__, torch_dtypes))


@_cached
def any_requires_grad(tensors: Tensors) -> bool:
    return any(map(operator.attrgetter("requires_grad"), tensors))


@_cached
def are_contiguous(tensors: Tensors) -> bool:
    return all(map(Tensor.is_contiguous, tensors))


@_cached
def are_base_tensors(values: Sequence[object]) -> bool:
    """Return whether the class of every value is exactly ``Tensor`` or ``Parameter``."""
    return _BASE_TYPES.issuperset(map(type, values))


@_cached
def are_strided_arrays(tensors: Tensors) -> bool:
    """Return whether all tensors are dense, and none is a zero tensor."""
    return (
        are_base_tensors(tensors)
        and {torch.strided}.issuperset(map(operator.attrgetter("layout"), tensors))
        and not any(map(operator.attrgetter("is_nested"), tensors))
        and not any(map(_torch_private.is_zero_tensor, tensors))
        and _QUANTIZED_DTYPES.isdisjoint(dtypes(tensors))
    )


@_cached
def are_materialized(tensors: Tensors) -> bool:
    """Return whether all tensors are dense, and their memory holds their values as they read."""
    if not are_strided_arrays(tensors):
        return False
    with _torch_private.without_function_modes():
        if any(map(Tensor.is_neg, tensors)):
            return False
        return _COMPLEX_DTYPES.isdisjoint(dtypes(tensors)) or not any(map(Tensor.is_conj, tensors))


@_cached
def unchecked_addresses(tensors: Tensors) -> list[Address]:
    """Return the addresses for comparing them. They are not safe to give to a kernel."""
    return list(map(Tensor.data_ptr, tensors))


@_cached
def addresses(tensors: Tensors) -> list[Address]:
    """Return the addresses of materialized tensors, or raise if one of them was freed."""
    starts = unchecked_addresses(tensors)
    lowest = min(starts)
    if lowest >= _MAX_OFFSET_BYTES:
        return starts
    highest_if_freed = _MAX_ITEMSIZE * max(map(Tensor.storage_offset, tensors))
    if lowest <= highest_if_freed:
        for tensor, start in zip(tensors, starts, strict=True):
            if start <= highest_if_freed:
                address(tensor, tensor.device)  # raises unless the tensor has memory
    return starts


def check_all_allocated(tensors: Tensors) -> None:
    """Raise if one of these materialized tensors was freed. torch's own copy would read it."""
    addresses(tensors)


@_cached
def _address_ranges(tensors: Tensors) -> list[tuple[Address, Address, int]]:
    """Return the start, the end and the index of each tensor that has elements, lowest first."""
    spans = sizes_in_bytes(tensors)
    if not are_contiguous(tensors):
        spans = list(map(_span_in_bytes, tensors))
    starts = unchecked_addresses(tensors)
    ends = map(operator.add, starts, spans)
    ranges = zip(starts, ends, itertools.count())
    return sorted(itertools.compress(ranges, counts(tensors)))


def _span_in_bytes(tensor: Tensor) -> int:
    """Return the distance from the start of a tensor's first element to the end of its last."""
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    last_offset = sum((size - 1) * stride for size, stride in dims)
    return (last_offset + 1) * tensor.itemsize


def first_overlapping(tensors: Tensors) -> int:
    """Return the index of a tensor that overlaps another, or -1. None of them may have gaps."""
    spaces: Sequence[Hashable] = devices(tensors)
    if any(map(operator.attrgetter("is_mps"), tensors)):
        spaces = list(map(_address_space, tensors))
    end_by_space: dict[Hashable, Address] = {}
    for start, end, index in _address_ranges(tensors):
        if start < end_by_space.get(spaces[index], 0):
            return index
        end_by_space[spaces[index]] = end
    return -1


def may_overlap(tensors: Tensors, others: Tensors) -> bool:
    """Return whether the addresses of a tensor in one list may be among those of the other."""
    # Both are sorted, so one pass through each is enough.
    ranges = iter(_address_ranges(tensors))
    start = 0
    end = 0
    for other_start, other_end, _ in _address_ranges(others):
        while end <= other_start:
            next_range = next(ranges, None)
            if next_range is None:
                return False
            start, end, _ = next_range
        if start < other_end:
            return True
    return False


def _width_and_pitch(tensor: Tensor) -> tuple[int, int] | None:
    """Describe a tensor that is equal runs of adjacent elements at equal distances, or return None.

    The width is the length of a run, and the pitch is the distance between the starts of two.
    """
    # From the innermost outwards, each dimension is merged with the last one if it continues it.
    sizes = [1]
    strides = [1]
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if stride == sizes[-1] * strides[-1]:
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            strides.append(stride)
    if len(sizes) != 2 or sizes[0] < _MIN_RUN_ELEMENTS:
        return None
    return sizes[0], strides[1]


def side_args(tensors: Tensors) -> tuple[SideArgs, list[int]]:
    """Describe materialized tensors as the sources or the targets of a native copy.

    Returns:
        The description, and the indices of the tensors whose strides it cannot express. It gives
        those as if they were contiguous.
    """
    pitched: list[PitchedArgs] = []
    irregular = []
    if not are_contiguous(tensors):
        for index, tensor in enumerate(tensors):
            if tensor.is_contiguous():
                continue
            runs = _width_and_pitch(tensor)
            if runs is None:
                irregular.append(index)
            else:
                width, pitch = runs
                pitched.append((index, width, pitch))
    return (addresses(tensors), dtype_codes(tensors), pitched), irregular
