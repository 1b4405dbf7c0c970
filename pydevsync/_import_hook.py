"""Runs a function as soon as a module has been imported.

``pydevsync run`` loads this file before torch, so it may import only the standard library.
"""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class AfterImport:
    """An import hook that calls ``action(module)`` once, right after the module's import.

    If the module has been imported already, the constructor calls ``action`` itself.

    Args:
        name: The module's full name.
        prepare: Called just before the module's own code runs, if that is still to come.
    """

    def __init__(
        self,
        name: str,
        action: Callable[[ModuleType], None],
        prepare: Callable[[], None] | None = None,
    ) -> None:
        self._name = name
        self._action = action
        self._prepare = prepare
        self._is_asking_other_finders = False
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        """Remove the hook, if it is still waiting."""
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the spec that the other finders give, with a loader that also runs the action."""
        if name != self._name or self._is_asking_other_finders:
            return None
        self._is_asking_other_finders = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking_other_finders = False
        if spec is None or spec.loader is None:
            return None
        original_exec_module = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            # One loader may serve many modules, as that of a zip file does.
            if self._prepare is not None and module.__name__ == name:
                self._prepare()
            original_exec_module(module)
            is_waiting = self in sys.meta_path
            if is_waiting and module.__name__ == name:
                self.cancel()
                self._action(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
