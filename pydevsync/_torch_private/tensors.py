"""Private names of tensors, storages, operators and devices."""

import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration

from pydevsync import _torch_private
from pydevsync._torch_private.table import Feature, always, attribute_name, uses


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


_BY_STORAGE = "The tensor's storage decides, which is slower."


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


@uses("torch.Tensor._base", disables=(Feature.INPLACE_LOSS, Feature.DDP_LIFETIME))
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
    if max(map(Tensor._use_count, tensors)) > 1:  # type: ignore[attr-defined]
        return False
    if any(tensor._backward_hooks is not None for tensor in tensors):
        return False
    # A storage is used by its tensor and by its Python object.
    storages = list(map(Tensor.untyped_storage, tensors))
    return max(map(torch._C._storage_Use_Count, [storage._cdata for storage in storages])) == 2


@uses(
    "torch.Tensor._version",
    disables=(Feature.ALIGNMENT, Feature.DATA_PARALLEL, Feature.TRANSFORMERS),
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


@uses(
    "torch._ops.OpOverloadPacket",
    "torch._ops.OpOverload()._schema",
    "torch._ops.OpOverload",
    disables=Feature.ALIGNMENT,
)
def written_arguments(func: Any) -> list[int | str]:
    """Return the positions and names that an operator's schema marks as written."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        func = getattr(func, func.overloads()[0])
    if not isinstance(func, torch._ops.OpOverload):
        return []
    written: list[int | str] = []
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written += [position, argument.name]
    return written


@uses(
    "torch._VF._pack_padded_sequence",
    is_alias=True,
    fallback=always(None),
    effect="The lengths of a packed sequence are not moved to the CPU.",
)
def pack_padded_sequence(*args: Any) -> Any:
    """Name the operator behind ``pack_padded_sequence``, for a function mode to recognise."""
    return torch._VF._pack_padded_sequence(*args)


@uses(
    "torch._C._nn._parse_to",
    is_alias=True,
    fallback=always(None),
    effect="A missing device in `Module.to` is repaired for each tensor instead.",
)
def parse_to(*args: Any, **kwargs: Any) -> Any:
    """Name the function that reads the arguments of ``Module.to``, for a mode to recognise."""
    return torch._C._nn._parse_to(*args, **kwargs)


for _operator in (
    "_foreach_add_",
    "_foreach_copy_",
    "_fused_adam_",
    "_has_compatible_shallow_copy_type",
    "_nested_view_from_jagged",
    "_pad_packed_sequence",
):
    attribute_name(
        f"torch.{_operator}",
        "Recognise this operator, or its family, whose operands are aligned by a rule of its own.",
        effect="No call has the name, so the rule is idle.",
    )


@uses(
    "torch._foreach_copy_",
    is_alias=True,
    fallback=always(None),
    effect="No call has the name, so the rule is idle.",
)
def foreach_copy(*args: Any) -> Any:
    """Name the operator that copies a list of tensors, for a function mode to recognise."""
    return torch._foreach_copy_(*args)


@uses(
    "torch._C._cuda_getCurrentRawStream",
    fallback=lambda index: torch.cuda.current_stream(index).cuda_stream,
    effect="`torch.cuda.current_stream` answers, which is slower.",
    only_if=lambda: "USE_CUDA=1" in torch.__config__.show().replace("=ON", "=1"),
)
def current_cuda_stream(index: int) -> int:
    """Return a stream's raw handle, without the cost of making a ``torch.cuda.Stream``."""
    return torch._C._cuda_getCurrentRawStream(index)


@uses(
    "torch.cpu._is_avx512_bf16_supported",
    fallback=always(False),
    effect="The CPU multiplies bfloat16 matrices in float32.",
)
def cpu_multiplies_bfloat16() -> bool:
    """Return whether the CPU has instructions for products in bfloat16."""
    return torch.cpu._is_avx512_bf16_supported()


def _find_cpu_library() -> str:
    return str(next(Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*")))


@uses("torch._C.__file__", fallback=_find_cpu_library, effect="It is found in torch's folder.")
def library_path() -> str:
    """Return the library through which torch's stable C interface can be reached."""
    return torch._C.__file__


@uses("torch._C._get_privateuse1_backend_name", disables=Feature.VIRTUAL_DEVICES)
def custom_device_type() -> str | None:
    """Return the name of the process's out-of-tree back end, if it has one."""
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


@uses("torch._register_device_module", disables=Feature.VIRTUAL_DEVICES)
def register_device_type(name: str, module: types.ModuleType) -> None:
    """Make ``name`` the process's out-of-tree back end, with ``module`` as ``torch.<name>``."""
    backend_registration.rename_privateuse1_backend(name)
    torch._register_device_module(name, module)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
