"""Clear errors for what virtual GPUs cannot imitate: whatever needs machine code for a GPU."""

import functools
import importlib.machinery
import re
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from pydevsync._errors import DeviceWarning
from pydevsync._import_hook import AfterImport

_CUDA_LIBRARY = re.compile(r"lib(torch_cuda|c10_cuda|cudart|cuda|cublas)\b")
_REFUSED_FUNCTIONS = {
    "_cuda_getCurrentBlasHandle": "call cuBLAS directly",
    "_cuda_cudaCachingAllocator_raw_alloc": "hand out raw device pointers",
    "_cuda_customAllocator": "use a custom allocator",
    "_cuda_memorySnapshot": "take a snapshot of the allocator",
    "_cuda_record_memory_history": "record the allocator's history",
    "_cuda_record_memory_history_legacy": "record the allocator's history",
    "_cuda_jiterator_compile_and_launch_kernel": "run a compiled CUDA kernel",
    "_cuda_set_sync_debug_mode": "set a sync debug mode; pydevsync.testing.traffic counts waits",
}


def refusal(action: str) -> NotImplementedError:
    return NotImplementedError(
        f"pydevsync: virtual GPUs cannot {action}. Turn that part of the program off, or run it on "
        "a real GPU."
    )


def _refusing(action: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise refusal(action)

    return refuse


def _refuse_triton(module: Any) -> None:
    module.JITFunction.run = _refusing("run a Triton kernel, unless TRITON_INTERPRET=1 is set")


def _refuse_cuda_sources(module: Any) -> None:
    compile_sources = module._jit_compile

    @functools.wraps(compile_sources)
    def jit_compile(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        paths = [sources] if isinstance(sources, str) else sources
        if any(module._is_cuda_file(str(path)) for path in paths):
            raise refusal(f"run the CUDA extension {name!r}")
        return compile_sources(name, sources, *args, **kwargs)

    module._jit_compile = jit_compile


def _explain_cuda_imports() -> None:
    loader: Any = importlib.machinery.ExtensionFileLoader
    create = loader.create_module

    def create_module(self: Any, spec: Any) -> Any:
        try:
            return create(self, spec)
        except ImportError as error:
            if not _CUDA_LIBRARY.search(str(error)):
                raise
            # It stays an ImportError, so that a library's own fall-back still works.
            message = str(refusal(f"run the compiled CUDA extension {spec.name!r}"))
            raise ImportError(message, name=error.name, path=error.path) from error

    loader.create_module = create_module


def _compile_without_inductor(self: object, graph: Any, inputs: Any, **options: Any) -> Any:
    warnings.warn(
        "pydevsync: virtual GPUs cannot run Triton kernels, so torch.compile traces the program "
        'and runs it with the "aot_eager" back end.',
        DeviceWarning,
        stacklevel=1,
    )
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def provide() -> None:
    for name, action in _REFUSED_FUNCTIONS.items():
        setattr(torch._C, name, _refusing(action))
    vars(torch._C)["_cuda_get_sync_debug_mode"] = lambda: 0

    refuse_graph = _refusing("capture a CUDA graph")
    torch.cuda.CUDAGraph.__new__ = staticmethod(refuse_graph)  # type: ignore[method-assign]
    torch.cuda.MemPool.__init__ = _refusing("use a memory pool")  # type: ignore[method-assign]
    vars(torch.cuda.graphs).update(
        _graph_pool_handle=refuse_graph, _cuda_isCurrentStreamCapturing=lambda: False
    )
    vars(torch.cuda).update(
        _get_pynvml_handler=_refusing("answer NVML's questions"),
        _compile_kernel=_refusing("run a compiled CUDA kernel"),
    )
    torch._TorchCompileInductorWrapper.__call__ = _compile_without_inductor  # type: ignore[method-assign,assignment]
    AfterImport("triton.runtime.jit", _refuse_triton)
    AfterImport("torch.utils.cpp_extension", _refuse_cuda_sources)
    _explain_cuda_imports()
