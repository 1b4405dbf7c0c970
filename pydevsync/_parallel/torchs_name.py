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
    def __subclasshook__(cls, other: type) -> Any:
        """Count as an instance any wrapper that is an instance of torch's own class."""
        if cls is DataParallel:
            return _TORCHS_CLASS in other.__mro__
        return NotImplemented

    def _read_from_model(self, name: str) -> Any:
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

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for name, default in _DEFAULT_STATE.items():
            if type(state.get(name)) is type(default) and state[name] == default:
                del state[name]
        return state

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle as torch's class, unless that would lose something or is not this class now."""
        if type(self) is not DataParallel:
            return super().__reduce_ex__(protocol)
        state = self.__getstate__()
        is_installed = sys.modules[_TORCHS_CLASS.__module__].DataParallel is DataParallel
        has_extras = any(name in state for name in _DEFAULT_STATE)
        has_indices = all(isinstance(device, int) for device in self.device_ids)
        if is_installed and has_indices and not has_extras:
            return super().__reduce_ex__(protocol)
        return object.__new__, (data_parallel.DataParallel,), state

    # A copy keeps its class, which the pickle above may not.

    def __copy__(self) -> "DataParallel[_Module]":
        made = object.__new__(type(self))
        made.__setstate__(self.__getstate__())
        return made

    def __deepcopy__(self, memo: dict[int, Any]) -> "DataParallel[_Module]":
        made = object.__new__(type(self))
        memo[id(self)] = made
        made.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return made
