"""Loads the native modules, or says why they cannot serve."""

import functools
import importlib
from pathlib import Path
from types import ModuleType

import torch

from pydevsync import _torch_private
from pydevsync._backends.cpu import CpuBackend, use_torch_threads
from pydevsync._backends.cuda import CudaBackend
from pydevsync._build_id import source_digest
from pydevsync._errors import BackendUnavailable

_PACKAGE = Path(__file__).parent.parent


def build_report(kind: str) -> str:
    """What the installation did about the ``"cpu"`` or ``"cuda"`` module."""
    path = _PACKAGE / "_build_report.txt"
    if not path.exists():
        return f"not built, because {_PACKAGE} is a source tree (run `pip install -e .` there)"
    return dict(line.split(": ", 1) for line in path.read_text().splitlines())[kind]


@functools.cache
def _module(kind: str) -> ModuleType:
    report = build_report(kind)
    if report.startswith("not built"):
        raise BackendUnavailable(f"they were {report}")
    try:
        module = importlib.import_module(f"pydevsync._{kind}")
    except ImportError as error:
        raise BackendUnavailable(f"they were {report}, but do not load: {error}") from error
    sources = _PACKAGE.parent / "csrc"
    if (sources / "common" / "loss.h").exists() and module.build_id != source_digest(sources, kind):
        raise BackendUnavailable("csrc/ has changed since they were built (run `pip install -e .`)")
    if kind == "cpu":
        use_torch_threads(module)
    return module


def instruction_sets() -> list[str]:
    """Those that this processor has, fastest first."""
    return _module("cpu").instruction_sets()


def load_cpu(choice: str) -> CpuBackend:
    offered = instruction_sets()
    if choice not in ("auto", *offered):
        raise BackendUnavailable(
            f"PYDEVSYNC_KERNELS is {choice}, and this processor has only {', '.join(offered)}"
        )
    return CpuBackend(_module("cpu"), offered[0] if choice == "auto" else choice)


def load_cuda(device: torch.device) -> CudaBackend:
    if torch.version.hip:
        raise BackendUnavailable("this torch is built for ROCm")
    module = _module("cuda")
    if reason := module.why_unusable(device.index):
        raise BackendUnavailable(
            f"{reason}. They were {build_report('cuda')}. With a V100 or a driver older than 580, "
            "reinstall with CUDACXX set to the nvcc of a CUDA 12 toolkit"
        )
    return _cuda_backend(module)


@functools.cache
def _cuda_backend(module: ModuleType) -> CudaBackend:
    return CudaBackend(module, _torch_private.current_cuda_stream)
