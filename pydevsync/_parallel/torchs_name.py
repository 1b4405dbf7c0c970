"""The class that ``install`` puts behind the name ``torch.nn.DataParallel``."""

import abc
import copy
import sys
from typing import Any, Generic, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn

from pydevsync._parallel import data_parallel

_Module = TypeVar("_Module", bound=nn.Module)
_TORCHS_CLASS = nn.DataParallel
# What a wrapper holds that torch's does not, if it was given none of our keywords.
_DEFAULT_STATE = {
    "scalars": "stack",
    "gather_outputs": True,
    "_batching_keywords": data_parallel.BATCHING_DEFAULTS,
}


class DataParallel(data_parallel.DataParallel, Generic[_Module], metaclass=abc.ABCMeta):
    """``pydevsync.DataParallel``, for a program that was written for torch's class.

    A write to an attribute stays on the wrapper, the model may be on any device, and a pickle
    opens where pydevsync is not installed.
    """

    __module__ = _TORCHS_CLASS.__module__
    _has_torchs_name = True

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        """Count as an instance any wrapper that is an instance of torch's own class."""
        if cls is DataParallel:
            return _TORCHS_CLASS in other.__mro__
        return NotImplemented

    def _read_from_model(self, name: str) -> object:
        value = super()._read_from_model(name)
        if isinstance(value, Tensor) and not torch.compiler.is_compiling():
            self._runtime.warn(
                f"{name} was read through the wrapper, where torch's class has no such attribute. "
                f"A walk over modules() that looks for {name} finds it twice. Read it from "
                ".module, and walk over .module.modules()."
            )
        return value

    def _write_to_model(self, name: str, value: Any) -> None:
        nn.Module.__setattr__(self, name, value)
        if getattr(self.module, name) is not value:
            self._runtime.warn(
                f"{name} was set on the wrapper, as in torch, so the model still has its old "
                f"value. To change the model, set .module.{name}."
            )

    def __getstate__(self) -> dict[str, object]:
        """Leave out our keywords where they have their defaults, which the class supplies."""
        state = super().__getstate__()
        for name, default in _DEFAULT_STATE.items():
            # The type comes first, since ``scalars`` may be a callable with its own ``__eq__``.
            if type(state.get(name)) is type(default) and state[name] == default:
                del state[name]
        return state

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle under torch's name if that loses nothing, and else as ``pydevsync.DataParallel``.

        pickle accepts torch's name only while ``install`` has put this class behind it.
        """
        if type(self) is not DataParallel:
            return super().__reduce_ex__(protocol)
        state = self.__getstate__()
        is_installed = sys.modules[_TORCHS_CLASS.__module__].DataParallel is DataParallel
        has_our_keywords = any(name in state for name in _DEFAULT_STATE)
        are_ids_integers = all(isinstance(device, int) for device in self.device_ids)
        if is_installed and are_ids_integers and not has_our_keywords:
            return super().__reduce_ex__(protocol)
        return object.__new__, (data_parallel.DataParallel,), state

    # Without these two, a copy would go through ``__reduce_ex__``, and might lose its class.

    def __copy__(self) -> "DataParallel[_Module]":
        wrapper_copy = object.__new__(type(self))
        wrapper_copy.__setstate__(self.__getstate__())
        return wrapper_copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "DataParallel[_Module]":
        wrapper_copy = object.__new__(type(self))
        memo[id(self)] = wrapper_copy
        wrapper_copy.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return wrapper_copy
