"""Private names of devices and of torch's native libraries."""

import types
from pathlib import Path

import torch
from torch.utils import backend_registration

from pydevsync._torch_private.table import Feature, always, uses


def _is_built_with_cuda() -> bool:
    """Ask the build's own record, which virtual GPUs do not change."""
    configuration = torch.__config__.show()
    return "USE_CUDA=1" in configuration or "USE_CUDA=ON" in configuration


@uses(
    "torch._C._cuda_getCurrentRawStream",
    fallback=lambda index: torch.cuda.current_stream(index).cuda_stream,
    effect="`torch.cuda.current_stream` answers, which is slower.",
    only_if=_is_built_with_cuda,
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
