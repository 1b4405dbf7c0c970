"""Describes the machine and the packages that a run uses."""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import torch
from case import Result
from meters import copy_bandwidth

from pydevsync._backends import backend_for

PACKAGES = (
    *("pydevsync", "torch", "transformers", "accelerate", "peft", "trl", "tensordict"),
    *("liger-kernel", "jax", "optax", "tensorflow", "tensorflow-cpu"),
)
# This entry is measured, so it differs between runs on one machine.
BANDWIDTH = "copy bandwidth, GB/s"
_HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def _processor() -> str:
    if sys.platform == "darwin":
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def _huge_pages() -> str:
    """Return the kernel's setting for transparent huge pages, which it lists in brackets."""
    if not _HUGE_PAGE_SETTING.exists():
        return "none"
    return re.findall(r"\[(\w+)\]", _HUGE_PAGE_SETTING.read_text())[0]


def _package_versions() -> dict[str, str]:
    installed = {
        package.name.replace("_", "-"): package.version
        for package in importlib.metadata.distributions()
    }
    return {name: installed[name] for name in PACKAGES if name in installed}


def describe(device: torch.device) -> Result:
    """Return all that a reader needs to know of where the benchmarks of this device run."""
    return {
        "processor": _processor(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "device": str(device),
        "kernels": backend_for(device).name,
        "threads": torch.get_num_threads(),
        "huge pages": _huge_pages(),
        "THP_MEM_ALLOC_ENABLE": os.environ.get("THP_MEM_ALLOC_ENABLE", "unset"),
        BANDWIDTH: round(copy_bandwidth(device) / 1e9, 1),
        "python": platform.python_version(),
        **_package_versions(),
    }


def title(machine: Result) -> str:
    """Return a short name for a description, such as ``AMD EPYC (avx2), 2 threads``."""
    if machine["device"].startswith("cuda"):
        return f"{len(machine['gpus'])} x {machine['gpus'][0]}"
    return f"{machine['processor']} ({machine['kernels']}), {machine['threads']} threads"
