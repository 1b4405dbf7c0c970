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

_PACKAGES = (
    *("torch", "triton", "liger-kernel", "transformers", "accelerate", "peft", "tensordict"),
    *("pytest", "pytest-timeout", "pytest-xdist", "psutil", "matplotlib"),
    *("setuptools", "cmake", "ninja", "pybind11"),
)


def _output_of(program: str | None, *arguments: str) -> str | None:
    if program is None:
        return None
    done = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    return (done.stdout + done.stderr).strip()


def _software() -> dict[str, object]:
    versions, missing = {}, []
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            missing.append(package)
    query = "--query-gpu=driver_version", "--format=csv,noheader"
    return {
        "python": platform.python_version(),
        "processors": os.cpu_count(),
        "driver": _output_of(shutil.which("nvidia-smi"), *query),
        "torch's CUDA": torch.version.cuda,
        "nvcc": _output_of(find_cuda_tool("nvcc"), "--version"),
        "compute-sanitizer": _output_of(find_cuda_tool("compute-sanitizer"), "--version"),
        "packages": versions,
        "missing packages": missing,
    }


def _gpus() -> list[dict[str, object]]:
    gpus = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        capability = f"{gpu.major}.{gpu.minor}"
        gpus.append({"name": gpu.name, "capability": capability, "bytes": gpu.total_memory})
    return gpus


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    """Return the mean time of ten calls, after one to warm up."""
    work()[0, 0].item()
    start = time.perf_counter()
    for _ in range(9):
        work()
    work()[0, 0].item()  # reading a value waits for the device
    return (time.perf_counter() - start) / 10


def _ceilings(device: torch.device) -> dict[str, float]:
    """Time a copy and a product of random values, since zeros would run faster."""
    on_gpu = device.type == "cuda"
    size = 8192 if on_gpu else 256
    dtype = torch.bfloat16 if on_gpu else torch.float32
    source = torch.randn(8 * size, size, device=device, dtype=dtype)
    target = torch.empty_like(source)
    copy_seconds = _seconds(lambda: target.copy_(source))
    product_seconds = _seconds(lambda: source[:size] @ source[-size:])
    return {
        "copy, GB/s read plus written": round(2 * source.nbytes / copy_seconds / 1e9, 1),
        f"product in {dtype}, TFLOP/s": round(2 * size**3 / product_seconds / 1e12, 3),
    }


def main(folder: Path, device: torch.device) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    facts = _software()
    write_json(folder / "facts.json", facts)
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. To try this without one, use --rehearse.")
    gpus = _gpus()
    ceilings = _ceilings(device)
    write_json(folder / "facts.json", facts | {"gpus": gpus} | ceilings)
    name = gpus[0]["name"] if gpus else device
    print(name, *(f"{figure}: {value}" for figure, value in ceilings.items()), sep="; ")


if __name__ == "__main__":
    main(Path(sys.argv[1]), torch.device(sys.argv[2]))
