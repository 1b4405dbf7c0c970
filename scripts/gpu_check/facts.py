"""Records the GPU, driver, versions and missing packages, and times a large copy and product.

The arguments are a folder for facts.json, and ``cuda`` or ``cpu``. It does not import the project.
"""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from gpu_check.stages import find_cuda_tool
from gpu_check.summary import write_json

_RUNTIME_PACKAGES = ("torch", "triton", "liger-kernel", "transformers", "accelerate", "peft")
_TEST_PACKAGES = ("tensordict", "pytest", "pytest-timeout", "pytest-xdist", "psutil", "matplotlib")
_BUILD_PACKAGES = ("setuptools", "cmake", "ninja", "pybind11")
_TIMED_CALLS = 10


def _read_output(program: str | None, *arguments: str) -> str | None:
    """Return all that a program prints, or None if it was not found."""
    if program is None:
        return None
    process = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    return (process.stdout + process.stderr).strip()


def _describe_software() -> dict[str, object]:
    versions = {}
    missing = []
    for package in (*_RUNTIME_PACKAGES, *_TEST_PACKAGES, *_BUILD_PACKAGES):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            missing.append(package)
    nvidia_smi = shutil.which("nvidia-smi")
    return {
        "python": platform.python_version(),
        "processors": os.cpu_count(),
        "driver": _read_output(nvidia_smi, "--query-gpu=driver_version", "--format=csv,noheader"),
        "torch's CUDA": torch.version.cuda,
        "nvcc": _read_output(find_cuda_tool("nvcc"), "--version"),
        "compute-sanitizer": _read_output(find_cuda_tool("compute-sanitizer"), "--version"),
        "packages": versions,
        "missing packages": missing,
    }


def _describe_gpus() -> list[dict[str, object]]:
    gpus = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        capability = f"{gpu.major}.{gpu.minor}"
        gpus.append({"name": gpu.name, "capability": capability, "bytes": gpu.total_memory})
    return gpus


def _measure_seconds(work: Callable[[], torch.Tensor]) -> float:
    """Return the mean time of several calls that return a matrix, after one to warm up."""

    def run_and_wait() -> None:
        work()[0, 0].item()  # reading a value waits for the device

    run_and_wait()
    start = time.perf_counter()
    for _ in range(_TIMED_CALLS - 1):
        work()
    run_and_wait()
    return (time.perf_counter() - start) / _TIMED_CALLS


def _measure_throughput(device: torch.device) -> dict[str, float]:
    """Return the rates of a copy and a product of random values, since zeros would run faster."""
    on_gpu = device.type == "cuda"
    size = 8192 if on_gpu else 256
    dtype = torch.bfloat16 if on_gpu else torch.float32
    source = torch.randn(8 * size, size, device=device, dtype=dtype)
    destination = torch.empty_like(source)
    copy_seconds = _measure_seconds(lambda: destination.copy_(source))
    product_seconds = _measure_seconds(lambda: source[:size] @ source[-size:])
    return {
        "copy, GB/s read plus written": round(2 * source.nbytes / copy_seconds / 1e9, 1),
        f"product in {dtype}, TFLOP/s": round(2 * size**3 / product_seconds / 1e12, 3),
    }


def main(folder: Path, device: torch.device) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    facts = _describe_software()
    write_json(folder / "facts.json", facts)  # these are of use even if the GPU fails
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. To try this without one, use --rehearse.")
    gpus = _describe_gpus()
    throughput = _measure_throughput(device)
    write_json(folder / "facts.json", facts | {"gpus": gpus} | throughput)
    name = gpus[0]["name"] if gpus else device
    print(name, *(f"{figure}: {value}" for figure, value in throughput.items()), sep="; ")


if __name__ == "__main__":
    _program, folder_name, device_name = sys.argv
    main(Path(folder_name), torch.device(device_name))
