"""Compiles and loads the C++ half of the virtual devices.

There are two kinds of virtual device, each with a library of its own: ``"virt"`` for
``enable_virtual_devices``, and ``"cuda"`` for the virtual GPUs of ``pydevsync run``.

Virtual GPUs must be loaded before torch, so this file imports neither torch nor pydevsync, and is
also loaded by its path. Run as a script, it is the process that compiles.
"""

import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal

DeviceType = Literal["virt", "cuda"]

_SOURCES = Path(__file__).with_name("csrc")
_COMPILER_FLAGS = ["-O1", "-std=c++20", "-fvisibility=hidden"]
_COMPILER_OUTPUT_SHOWN = 4000  # characters
# ctypes takes every other function to return an int.
_RESULT_TYPES = {
    "pds_can_access_peer": ctypes.c_bool,
    "pds_close_journal": ctypes.c_void_p,
    "pds_forked": ctypes.c_bool,
    "pds_highest_memory": ctypes.c_int64,
    "pds_machine": ctypes.c_void_p,
    "pds_memory_fraction": ctypes.c_double,
    "pds_open_journal": ctypes.c_bool,
    "pds_start_autograd": ctypes.c_bool,
    "pds_start_checking": ctypes.c_bool,
    "pds_stop_checking": ctypes.c_char_p,
}


def _torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise RuntimeError("the virtual devices need torch, which is not installed.")
    return Path(spec.origin).parent


def _cached_path(device_type: DeviceType) -> Path:
    """Return where the library belongs. Its name changes with its sources, and with torch."""
    torch_folder = _torch_folder()
    digest = hashlib.sha256(bytes(torch_folder))
    # Machines with different processors may share a home folder.
    digest.update(os.uname().machine.encode())
    for path in (torch_folder / "version.py", Path(__file__), *sorted(_SOURCES.iterdir())):
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache / "torch_extensions")
    # torch gives its extensions this suffix on macOS too.
    return folder.absolute() / f"pydevsync_{device_type}_{digest.hexdigest()[:16]}.so"


def _refuse_gpu_build() -> None:
    """Raise if torch is built for NVIDIA's, AMD's or Intel's GPUs, as it allows only one kind."""
    versions = runpy.run_path(str(_torch_folder() / "version.py"))
    if any(versions.get(toolkit) for toolkit in ("cuda", "hip", "xpu")):
        raise RuntimeError(
            "virtual GPUs need a CPU build of torch, and this one is built for GPUs. Install the "
            'CPU build in an environment of its own: choose "CPU" on PyTorch\'s "Get Started" '
            "page. pydevsync.testing.enable_virtual_devices works with every build."
        )


def build(device_type: DeviceType) -> Path:
    """Return the path of the library, which the first call for each build of torch compiles.

    Raises:
        RuntimeError: It does not compile, or virtual GPUs are asked of a GPU build of torch.
    """
    if device_type == "cuda":
        _refuse_gpu_build()
    path = _cached_path(device_type)
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the ranks of a job all come here at once
        if not path.exists():
            _compile_in_child(device_type, path)
    return path


def _compile_in_child(device_type: DeviceType, path: Path) -> None:
    """Compile in another process, since that needs torch, which this one may not import yet."""
    if sys.stderr is not None and sys.stderr.isatty():
        print("pydevsync: compiling the virtual devices, once.", file=sys.stderr)
    # The child finds this process's torch, and is not itself under `pydevsync run`.
    environment = {name: value for name, value in os.environ.items() if "PYDEVSYNC" not in name}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    code = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    command = [sys.executable, "-c", code, device_type, str(path)]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode != 0:
        raise RuntimeError(
            "the virtual devices did not compile. They need GCC 10 or Clang 12, or later; CXX "
            f"chooses the compiler. It said:\n{child.stderr[-_COMPILER_OUTPUT_SHOWN:]}"
        )


def _compile(device_type: str, path: Path) -> None:
    import ninja
    from torch.utils import cpp_extension

    compiler_flags = list(_COMPILER_FLAGS)
    if device_type == "cuda":
        compiler_flags.append("-DPDS_CUDA")
    # torch looks for ninja on the PATH, which lacks it when the environment is not activated.
    os.environ["PATH"] = os.pathsep.join([ninja.BIN_DIR, *os.get_exec_path()])
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        # Most of the time goes on torch's headers, and one source file reads them once.
        source = Path(folder, "all.cpp")
        names = sorted(file.name for file in _SOURCES.glob("*.cpp"))
        source.write_text("".join(f'#include "csrc/{name}"\n' for name in names))
        shutil.copytree(_SOURCES, Path(folder, "csrc"))
        built = cpp_extension.load(
            path.stem,
            [str(source)],
            extra_cflags=compiler_flags,
            extra_ldflags=[f"-Wl,-rpath,{_torch_folder() / 'lib'}"],
            build_directory=folder,
            is_python_module=False,
        )
        os.replace(built, path)


def _load_torch_core() -> None:
    """Load c10 first, so that the process gets the C++ runtime that torch was built with."""
    name = "libc10.dylib" if sys.platform == "darwin" else "libc10.so"
    path = _torch_folder() / "lib" / name
    # A distribution may keep it among the system's libraries, which have that runtime anyway.
    if path.exists():
        ctypes.CDLL(str(path.resolve()))


@functools.cache
def load(device_type: DeviceType) -> ctypes.CDLL:
    """Load the library, which registers the devices with torch's C++ core.

    Raises:
        RuntimeError: :func:`build` has failed, or the system refuses to load its result.
    """
    path = build(device_type)
    try:
        _load_torch_core()
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise RuntimeError(
            f"the virtual devices were compiled, but do not load: {error}. Delete {path} to "
            "compile them again; CXX chooses the compiler."
        ) from error
    for name, result_type in _RESULT_TYPES.items():
        getattr(library, name).restype = result_type
    return library


if __name__ == "__main__":
    _compile(device_type=sys.argv[1], path=Path(sys.argv[2]))
