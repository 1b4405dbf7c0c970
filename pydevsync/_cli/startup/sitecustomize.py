"""``pydevsync run`` puts this folder on the PYTHONPATH, so that every Python process runs it.

It imports nothing heavy until the program itself imports torch.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(_HERE))


def _load(spec: Any) -> Any:
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_file(*parts: str) -> Any:
    """Load a file of pydevsync without importing its package, which would import torch."""
    path = os.path.join(_PACKAGE_FOLDER, *parts)
    return _load(importlib.util.spec_from_file_location("_pydevsync_file", path))


def _import_without_torch(name: str) -> Any:
    """Import a module of pydevsync under another name, which skips the package's ``__init__``."""
    package = types.ModuleType("_pydevsync_startup")
    package.__path__ = [_PACKAGE_FOLDER]
    sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(package.__name__ + "." + name)


def _before_torch() -> None:
    # torch asks for its CUDA hooks once, while it is being imported.
    if os.environ.get("PYDEVSYNC_VIRTUAL_GPUS") and importlib.util.find_spec("pydevsync"):
        _load_file("testing", "_library.py").load("cuda")


def _after_torch(_: object) -> None:
    # It is there already if this import of torch is its own.
    if "pydevsync" not in sys.modules and importlib.util.find_spec("pydevsync"):
        importlib.import_module("pydevsync")


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    if sys.version_info >= (3, 10):  # noqa: UP036 (a child may be any Python)
        hook = _import_without_torch("_import_hook")
        hook.AfterImport("torch", _after_torch, prepare=_before_torch)
        hook.AfterImport(
            "pydevsync", lambda _: importlib.import_module("pydevsync._cli.program").begin()
        )
        _import_without_torch("_processes.watch").start()
    if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):
        sys.modules["sitecustomize"] = _load(hidden)


if __name__ == "sitecustomize":
    _start()
