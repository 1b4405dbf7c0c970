"""Builds csrc/cuda for the host, and attaches it to the virtual devices."""

import ctypes
import fcntl
import functools
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import cmake
import ninja
import pybind11
import torch

from pydevsync._backends.cuda import CudaBackend
from pydevsync.testing._machine import library
from support.paths import ROOT

CMAKE = str(Path(cmake.CMAKE_BIN_DIR) / "cmake")
ORDERS = {"forward": 0, "backward": 1, "shuffled": 2}


def run_cmake(*arguments):
    done = subprocess.run([CMAKE, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def build(source, folder, *, sanitize=False):
    """Returns the path of the module."""
    run_cmake(
        *("-S", source, "-B", folder, "-G", "Ninja"),
        f"-DCMAKE_MAKE_PROGRAM={Path(ninja.BIN_DIR) / 'ninja'}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        "-DPYDEVSYNC_BUILD=emulator",
        f"-DPYDEVSYNC_SANITIZE={sanitize}",
    )
    run_cmake("--build", folder)
    return str(Path(folder) / f"_cuda{sysconfig.get_config_var('EXT_SUFFIX')}")


@functools.cache
def module_path():
    # The sanitizer tests name a build of their own.
    if named := os.environ.get("EMULATOR_MODULE"):
        return named
    folder = ROOT / "build" / "emulator"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # several test processes share the folder
        return build(ROOT, folder)


@functools.cache
def controls():
    loaded = ctypes.CDLL(module_path())
    loaded.pds_attach(ctypes.c_void_p(library().pds_machine()))
    loaded.pds_set_order(ORDERS["shuffled"])
    return loaded


def kernel_names():
    """The names of the ``__global__`` functions in the sources."""
    names = set()
    for path in (ROOT / "csrc" / "cuda").iterdir():
        code = re.sub(r"//.*", "", path.read_text())
        for declaration in re.findall(r"__global__([^{;]*)", code):
            names.add(re.findall(r"(\w+)\s*\(", declaration)[-1])
    return names


@functools.cache
def kernel_addresses():
    """Every kernel that can be launched, with its address, from the module's symbol table.

    A template counts once for each instance. A launch passes one argument, so the empty kernel
    that only shows whether the module loads is left out.
    """
    table = subprocess.check_output(["nm", "--demangle", module_path()], text=True)
    table = table.replace("(anonymous namespace)::", "")
    functions = re.findall(r"^([0-9a-f]+) [tTW] (.+)$", table, re.MULTILINE)
    anchor_names = ("pds_attach", "_pds_attach")  # on macOS, C's names start with an underscore
    anchor = next(int(offset, 16) for offset, name in functions if name in anchor_names)
    base = ctypes.cast(controls().pds_attach, ctypes.c_void_p).value - anchor
    signature = re.compile(
        rf"(?:void )?(?:\w+::)*((?:{'|'.join(kernel_names())})(?:<.*>)?)\([^()]+\)"
    )
    addresses = {}
    for offset, name in functions:
        if "{lambda" not in name and (kernel := signature.fullmatch(name)):
            addresses[kernel[1]] = base + int(offset, 16)
    return addresses


def take_launched_kernels():
    """The kernels that were launched since the previous call."""
    return {
        name
        for name, address in kernel_addresses().items()
        if controls().pds_take_launched(ctypes.c_void_p(address))
    }


def stream_handle(index):
    """As csrc/emulator/runtime.h reads it. Like CUDA's, it is 0 for every default stream."""
    stream = torch.accelerator.current_stream(index).stream_id
    return stream and stream << 8 | index + 1


class EmulatedBackend(CudaBackend):
    """Stands in for the questions that are put to torch.cuda."""

    def can_map_peers(self):
        return True

    def has_nccl(self):
        return False


@functools.cache
def module():
    """What pydevsync._cuda is on a GPU."""
    controls()
    spec = importlib.util.spec_from_file_location("emulated._cuda", module_path())
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


@functools.cache
def backend():
    return EmulatedBackend(module(), stream_handle)
