"""Clear errors for what virtual GPUs cannot imitate: whatever needs machine code for a GPU."""

import functools
import importlib.machinery
import re
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from pydevsync._errors import DeviceWarning
from pydevsync._import_hook import AfterImport

_CUDA_LIBRARY = re.compile(r"lib(torch_cuda|c10_cuda|cudart|cuda|cublas)\b")
# By its name in torch._C, what a function would have the virtual GPUs do.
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
    """Return the error that says "virtual GPUs cannot <action>"."""
    return NotImplementedError(
        f"pydevsync: virtual GPUs cannot {action}. Turn that part of the program off, or run it on "
        "a real GPU."
    )


def _make_refuser(action: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise refusal(action)

    return refuse


def _refuse_triton(module: types.ModuleType) -> None:
    module.JITFunction.run = _make_refuser("run a Triton kernel, unless TRITON_INTERPRET=1 is set")


def _refuse_cuda_sources(module: types.ModuleType) -> None:
    """Make ``torch.utils.cpp_extension`` refuse an extension that has a CUDA file."""
    compile_sources = module._jit_compile

    @functools.wraps(compile_sources)
    def jit_compile(
        name: str, sources: str | Sequence[object], *args: object, **kwargs: object
    ) -> object:
        paths = [sources] if isinstance(sources, str) else sources
        if any(module._is_cuda_file(str(path)) for path in paths):
            raise refusal(f"run the CUDA extension {name!r}")
        return compile_sources(name, sources, *args, **kwargs)

    vars(module)["_jit_compile"] = jit_compile


def _explain_cuda_imports() -> None:
    """Say why a compiled module that links a CUDA library cannot be imported."""
    loader: Any = importlib.machinery.ExtensionFileLoader
    create = loader.create_module

    def create_module(self: object, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        try:
            return create(self, spec)
        except ImportError as error:
            if not _CUDA_LIBRARY.search(str(error)):
                raise
            # It stays an ImportError, so that a library's own fall-back still works.
            message = str(refusal(f"run the compiled CUDA extension {spec.name!r}"))
            raise ImportError(message, name=error.name, path=error.path) from error

    loader.create_module = create_module


def _compile_without_inductor(
    self: object, graph: torch.fx.GraphModule, inputs: list[torch.Tensor], **options: object
) -> object:
    warnings.warn(
        "pydevsync: virtual GPUs cannot run Triton kernels, so torch.compile traces the program "
        'and runs it with the "aot_eager" back end.',
        DeviceWarning,
        stacklevel=1,
    )
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def provide() -> None:
    """Put a refusal in the place of each thing that cannot work."""
    for name, action in _REFUSED_FUNCTIONS.items():
        setattr(torch._C, name, _make_refuser(action))
    vars(torch._C)["_cuda_get_sync_debug_mode"] = lambda: 0

    refuse_graph = _make_refuser("capture a CUDA graph")
    torch.cuda.CUDAGraph.__new__ = staticmethod(refuse_graph)  # type: ignore[method-assign]
    torch.cuda.MemPool.__init__ = _make_refuser("use a memory pool")  # type: ignore[method-assign]
    vars(torch.cuda.graphs).update(
        _graph_pool_handle=refuse_graph, _cuda_isCurrentStreamCapturing=lambda: False
    )
    vars(torch.cuda).update(
        _get_pynvml_handler=_make_refuser("answer NVML's questions"),
        _compile_kernel=_make_refuser("run a compiled CUDA kernel"),
    )
    torch._TorchCompileInductorWrapper.__call__ = _compile_without_inductor  # type: ignore[method-assign,assignment]
    AfterImport("triton.runtime.jit", _refuse_triton)
    AfterImport("torch.utils.cpp_extension", _refuse_cuda_sources)
    _explain_cuda_imports()
