"""``pydevsync run`` puts this folder on the PYTHONPATH, so that every Python process runs it.

It imports nothing heavy until the program itself imports torch.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(spec: Any) -> Any:
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_file(*parts: str) -> Any:
    """Load a file of pydevsync without importing the package, which would import torch."""
    path = os.path.abspath(os.path.join(_HERE, os.pardir, os.pardir, *parts))
    return _load(importlib.util.spec_from_file_location("_pydevsync_startup", path))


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
        hook = _load_file("_import_hook.py")
        hook.AfterImport("torch", _after_torch, prepare=_before_torch)
        hook.AfterImport(
            "pydevsync", lambda _: importlib.import_module("pydevsync._cli.run").begin()
        )
    if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):
        sys.modules["sitecustomize"] = _load(hidden)


if __name__ == "sitecustomize":
    _start()
