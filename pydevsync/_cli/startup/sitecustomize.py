"""``pydevsync run`` puts this folder on the PYTHONPATH, so that every Python process runs it.

It imports nothing heavy until the program itself imports torch. A child may be any Python, also
an older one or one without pydevsync, and must still start.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(_HERE))


def _execute(spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
    """Run a module's code, without entering it into ``sys.modules``."""
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_file(*parts: str) -> types.ModuleType:
    """Load a file of pydevsync without importing its package, which would import torch."""
    path = os.path.join(_PACKAGE_FOLDER, *parts)
    spec = importlib.util.spec_from_file_location("_pydevsync_file", path)
    assert spec is not None
    return _execute(spec)


def _import_without_torch(name: str) -> types.ModuleType:
    """Import a module of pydevsync under another name, which skips the package's ``__init__``."""
    package = types.ModuleType("_pydevsync_startup")
    package.__path__ = [_PACKAGE_FOLDER]
    sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(package.__name__ + "." + name)


def _load_virtual_gpus() -> None:
    # torch asks for its CUDA hooks once, while it is being imported.
    if os.environ.get("PYDEVSYNC_VIRTUAL_GPUS") and importlib.util.find_spec("pydevsync"):
        _load_file("testing", "_library.py").load("cuda")


def _import_pydevsync(torch: types.ModuleType) -> None:
    # It is in sys.modules already if this import of torch is its own.
    if "pydevsync" not in sys.modules and importlib.util.find_spec("pydevsync"):
        importlib.import_module("pydevsync")


def _set_up_process(pydevsync: types.ModuleType) -> None:
    importlib.import_module("pydevsync._cli.program").set_up_process()


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own ``sitecustomize``, whose place this file has taken."""
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None:
        sys.modules["sitecustomize"] = _execute(spec)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    if sys.version_info >= (3, 10):  # noqa: UP036 (a child may be any Python)
        import_hook = _import_without_torch("_import_hook")
        import_hook.AfterImport("torch", _import_pydevsync, prepare=_load_virtual_gpus)
        import_hook.AfterImport("pydevsync", _set_up_process)
        _import_without_torch("_processes.watch").start()
    _run_hidden_sitecustomize()


if __name__ == "sitecustomize":
    _start()
