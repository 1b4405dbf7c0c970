"""Runs a function once a module has been imported. It is also loaded by path, before torch."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


class AfterImport:
    """Calls ``action(module)`` now if the module is there, else right after its import."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action, self._searching = name, action, False
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                self.cancel()
                self._action(module)

        spec.loader.exec_module = exec_module
        return spec
