"""Runs a function once a module has been imported. It is also loaded before torch."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


class AfterImport:
    """Calls ``action(module)`` now if the module is there, else right after its import.

    In the second case ``prepare()`` is called just before the module's own code runs.
    """

    def __init__(
        self,
        name: str,
        action: Callable[[Any], None],
        prepare: Callable[[], None] | None = None,
    ) -> None:
        self._name = name
        self._action = action
        self._prepare = prepare
        self._searching = False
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
            if self._prepare is not None and module.__name__ == name:
                self._prepare()
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                self.cancel()
                self._action(module)

        spec.loader.exec_module = exec_module
        return spec
