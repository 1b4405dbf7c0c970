"""The entry point of the ``pydevsync`` command.

It lies outside the package because importing the package imports torch, which takes seconds, and
``pydevsync run`` has no use for it before it becomes Python.
"""

import importlib
import importlib.util
import sys
import types


def main() -> int:
    """Run the command from the package's files, without running the package's ``__init__``."""
    spec = importlib.util.find_spec("pydevsync")
    assert spec is not None and spec.submodule_search_locations is not None
    package = types.ModuleType("_pydevsync_without_torch")
    package.__path__ = list(spec.submodule_search_locations)
    sys.modules[package.__name__] = package
    return importlib.import_module(f"{package.__name__}._cli").main()
