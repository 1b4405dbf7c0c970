"""Loads the native modules, or says why their kernels cannot run and what the user can do."""

import functools
import importlib
import re
from pathlib import Path
from types import ModuleType

import torch

from pydevsync import _torch_private
from pydevsync._backends import layouts
from pydevsync._backends.cpu import CpuBackend, use_torch_threads
from pydevsync._backends.cuda import CudaBackend
from pydevsync._build_id import source_digest
from pydevsync._errors import BackendUnavailable

_PACKAGE = Path(__file__).parent.parent
_REINSTALL = "Reinstall pydevsync on this machine."
_USE_CUDA_12 = "with CUDACXX set to the nvcc of a CUDA 12 toolkit"
_OLDEST_ARCHITECTURE_OF_CUDA_13 = 75

# Values of cudaError_t.
_NO_CODE_FOR_DEVICE = (98, 209)
_DRIVER_TOO_OLD = (35, 36)
_PTX_NOT_COMPILED = (221, 222, 223)
_DRIVER_BROKEN = (34, 803, 804)
_DEVICE_BUSY = (2, 46)


class KernelsUnavailable(BackendUnavailable):
    """A native module cannot be used.

    The message has no final full stop, since whoever catches this puts it into a longer one.

    Attributes:
        reason: A clause that says why.
        fix: A sentence that says what to do.
    """

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.reason = reason
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.reason}. {self.fix.removesuffix('.')}"


def _read_build_report() -> dict[str, str]:
    """Return the lines that the installation wrote, by their keys: cpu, cuda and perhaps fix."""
    path = _PACKAGE / "_build_report.txt"
    if not path.exists():
        report = f"not built, because {_PACKAGE} is a source tree"
        return {"cpu": report, "cuda": report, "fix": "Run `pip install -e .` there."}
    return dict(line.split(": ", 1) for line in path.read_text(encoding="utf-8").splitlines())


def build_report(device_type: str) -> str:
    """Return what the installation did about the ``"cpu"`` or ``"cuda"`` module."""
    return _read_build_report()[device_type]


@functools.cache
def _module(device_type: str) -> ModuleType:
    """Import the ``"cpu"`` or ``"cuda"`` module, and make it ready for use."""
    report = build_report(device_type)
    if report.startswith("not built"):
        raise KernelsUnavailable(f"they were {report}", _read_build_report().get("fix", _REINSTALL))
    try:
        module = importlib.import_module(f"pydevsync._{device_type}")
    except ImportError as error:
        reason = f"they were {report}, but do not load: {error}"
        raise KernelsUnavailable(reason, _REINSTALL) from error
    sources = _PACKAGE.parent / "csrc"
    is_editable_install = (sources / "common" / "loss.h").exists()
    if is_editable_install and module.build_id != source_digest(sources, device_type):
        raise KernelsUnavailable(
            "csrc/ has changed since they were built", "Run `pip install -e .`."
        )
    if device_type == "cpu":
        use_torch_threads()
        layouts.enable()
    return module


def instruction_sets() -> list[str]:
    """Return the instruction sets whose kernels this processor can run, fastest first."""
    _module("cpu")  # raises with the reason if the import below would fail
    from pydevsync._cpu import instruction_sets as native_instruction_sets

    return native_instruction_sets()


def load_cpu(choice: str) -> CpuBackend:
    """Return the CPU back end for an instruction set, or for the fastest one with ``"auto"``."""
    available = instruction_sets()
    if choice not in ("auto", *available):
        raise KernelsUnavailable(
            f"PYDEVSYNC_KERNELS is {choice}, and this processor has only {', '.join(available)}",
            "Unset PYDEVSYNC_KERNELS.",
        )
    return CpuBackend(_module("cpu"), available[0] if choice == "auto" else choice)


def load_cuda(device: torch.device) -> CudaBackend:
    """Return the CUDA back end, after checking that its kernels can run on ``device``."""
    if torch.version.hip:
        raise KernelsUnavailable("this torch is built for ROCm", "There are no kernels for ROCm.")
    backend = _cuda_backend(_module("cuda"))
    _module("cpu")  # it reads the layouts of tensors on any device
    reason = backend.why_unusable(device)
    if reason:
        raise KernelsUnavailable(
            f"{reason}. They were {build_report('cuda')}", _fix_for_cuda_error(reason, device)
        )
    return backend


def _fix_for_cuda_error(message: str, device: torch.device) -> str:
    """Return advice for a message of ``check`` in csrc/cuda/runtime.cu, by the error's number."""
    match = re.match(r"CUDA error (\d+)", message)
    number = int(match[1]) if match else None
    if number in _NO_CODE_FOR_DEVICE or number in _PTX_NOT_COMPILED:
        major, minor = torch.cuda.get_device_capability(device)
        architecture = 10 * major + minor
        if architecture < _OLDEST_ARCHITECTURE_OF_CUDA_13:
            return f"Reinstall {_USE_CUDA_12}, and CUDAARCHS={architecture}."
        return (
            f"Reinstall with CUDAARCHS={architecture}, and an nvcc that offers sm_{architecture}."
        )
    if number in _DRIVER_TOO_OLD:
        return f"Update the driver (CUDA 13 needs 580), or reinstall {_USE_CUDA_12}."
    if number in _DRIVER_BROKEN:
        return "Reboot if the driver was updated, and take other libcuda files off LD_LIBRARY_PATH."
    if number in _DEVICE_BUSY:
        return f"Free {device}: its memory is full, or another process has it exclusively."
    return f"Check that nvidia-smi works, and that torch can use {device}."


@functools.cache
def _cuda_backend(module: ModuleType) -> CudaBackend:
    """Return the one back end that all GPUs share."""
    return CudaBackend(module, _torch_private.current_cuda_stream)
