"""Private names of tensors and storages."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._torch_private.table import Feature, always, uses

_BY_STORAGE = "The tensor's storage decides, which is slower."


def _hides_storage(tensor: Tensor) -> bool:
    """Return whether a tensor has no storage, or one that refuses to give its address."""
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True
    return False


def _has_bytes_without_address(tensor: Tensor) -> bool:
    """Recognise a zero tensor. An offloaded weight has no address either, but also no bytes."""
    if tensor.is_meta or type(tensor) is not Tensor or _torch_private.is_transforming():
        return False
    try:
        return tensor.untyped_storage().nbytes() > 0 and _hides_storage(tensor)
    except RuntimeError:
        return False


@uses(
    "torch.Tensor._is_zerotensor",
    is_alias=True,
    fallback=_has_bytes_without_address,
    effect=_BY_STORAGE,
)
def is_zero_tensor(tensor: Tensor) -> bool:
    """Return whether a tensor is a gradient of zeros that has no memory."""
    return tensor._is_zerotensor()


@uses("torch._C._functorch.is_legacy_batchedtensor", fallback=_hides_storage, effect=_BY_STORAGE)
def is_batched_gradient(tensor: Tensor) -> bool:
    """Return whether a tensor stands for several gradients, as in a vectorized Jacobian."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


@uses(
    "torch._C._functorch.is_functorch_wrapped_tensor",
    is_alias=True,
    fallback=_hides_storage,
    effect=_BY_STORAGE,
)
def is_wrapped_by_transform(tensor: Tensor) -> bool:
    """Return whether a tensor is a wrapper that ``torch.func`` has made."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@uses(
    "torch._C._has_storage", fallback=lambda tensor: not _hides_storage(tensor), effect=_BY_STORAGE
)
def has_storage(tensor: Tensor) -> bool:
    """Return whether a tensor has a storage of its own."""
    return torch._C._has_storage(tensor) and not _torch_private.is_wrapped_by_transform(tensor)


def has_own_dispatch(tensor: Tensor) -> bool:
    """Return whether a tensor is of a subclass that computes its operators itself."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


@uses(
    "torch.Tensor._base",
    disables=(Feature.INPLACE_LOSS, Feature.DDP_LIFETIME, Feature.PIPELINE, Feature.PLANNING),
)
def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that a view was taken from, or the tensor itself if it is no view."""
    return tensor if tensor._base is None else tensor._base


@uses("torch.Tensor._use_count", disables=Feature.INPLACE_LOSS)
def tensor_use_count(tensor: Tensor) -> int:
    """Count a tensor's Python object, its views, and the autograd nodes that saved it."""
    return tensor._use_count()  # type: ignore[attr-defined]


@uses(
    "torch._C._storage_Use_Count",
    "torch.UntypedStorage._cdata",
    fallback=always(sys.maxsize),
    effect="Every storage counts as in use, so the loss reuses less memory.",
)
def storage_use_count(storage: torch.UntypedStorage) -> int:
    """Count a storage's Python object, and the tensors that use it."""
    return torch._C._storage_Use_Count(storage._cdata)


@uses(
    "torch.Tensor._use_count",
    "torch.Tensor._backward_hooks",
    "torch._C._storage_Use_Count",
    "torch.UntypedStorage._cdata",
    fallback=always(False),
    effect="The replicas of DataParallel get new tensors at each step, which is slower.",
)
def are_unshared(tensors: Sequence[Tensor]) -> bool:
    """Return whether no view, alias, autograd node or gradient hook is tied to any tensor."""
    # This runs over all of a model's weights at each step, and ``map`` keeps it out of Python.
    if max(map(Tensor._use_count, tensors)) > 1:  # type: ignore[attr-defined]
        return False
    if any(tensor._backward_hooks is not None for tensor in tensors):
        return False
    storages = list(map(Tensor.untyped_storage, tensors))
    use_counts = map(torch._C._storage_Use_Count, [storage._cdata for storage in storages])
    # A storage is used by its tensor and by its Python object.
    return max(use_counts) == 2


@uses(
    "torch.Tensor._version",
    disables=(Feature.ALIGNMENT, Feature.DATA_PARALLEL, Feature.PIPELINE, Feature.TRANSFORMERS),
)
def version_of(tensor: Tensor) -> int:
    """Return a number that changes with each write that autograd knows of.

    Inference mode keeps no count.
    """
    return 0 if tensor.is_inference() else tensor._version


@uses("torch.Tensor._version", disables=Feature.DATA_PARALLEL)
def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    """Return the version of each of many tensors."""
    if any(map(Tensor.is_inference, tensors)):
        return list(map(_torch_private.version_of, tensors))
    return [tensor._version for tensor in tensors]


def _coalesced_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    coalesced = tensor.coalesce()
    return coalesced.indices(), coalesced.values()


@uses(
    "torch.Tensor._indices",
    "torch.Tensor._values",
    fallback=_coalesced_parts,
    effect="The tensor is coalesced first.",
)
def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and values of a sparse tensor, as they are stored."""
    return tensor._indices(), tensor._values()
