"""The arguments of a wrapper's call, by the paths under which they are cut and remembered."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pydevsync import _tree
from pydevsync._batches import stated
from pydevsync._batches.cut_rules import Arguments
from pydevsync._batches.hints import without_hints
from pydevsync._errors import DeviceMismatch

CALLER = "DataParallel"


def _function_of(target: Any) -> Any:
    return target.forward if isinstance(target, nn.Module) else target


def in_declared_order(kwargs: dict[str, Any], target: Any) -> dict[str, Any]:
    """Put the model's first parameter first, however the caller wrote them."""
    code = getattr(inspect.unwrap(_function_of(target)), "__code__", None)
    names = getattr(code, "co_varnames", ())
    return {name: kwargs[name] for name in names if name in kwargs} | kwargs


class Call:
    """The arguments of a call by their paths, and the way back to ``args`` and ``kwargs``."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._paths: dict[int | str, str] = {index: f"args[{index}]" for index in range(len(args))}
        self._paths |= {name: f"kwargs[{name!r}]" for name in kwargs}
        self.arguments = dict(zip(self._paths.values(), [*args, *kwargs.values()], strict=True))

    def unpack(self, chunk: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = [chunk[path] for key, path in self._paths.items() if isinstance(key, int)]
        kwargs = {key: chunk[path] for key, path in self._paths.items() if isinstance(key, str)}
        return tuple(args), kwargs

    def tensors(self) -> list[Tensor]:
        """Return the call's tensors, and refuse one without values, or a cyclic or endless nest."""
        tensors = []
        for path, value in self.arguments.items():
            leaves, shape = _tree.flatten(without_hints(value), CALLER, path)
            for index, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor) and leaf.is_meta:
                    name = path + _tree.path_of(shape, index)
                    raise DeviceMismatch(
                        f"{CALLER}: {name} is on the meta device, so it has no values."
                    )
                if isinstance(leaf, Tensor):
                    tensors.append(leaf)
        return tensors

    def state_dims(self, in_dims: Any, target: Any, caller: str = CALLER) -> None:
        """Put hints around the arguments that ``in_dims`` names, by position or by name."""
        if isinstance(in_dims, int):
            dims = dict.fromkeys(self._paths, in_dims)
        else:
            dims = _by_position_and_name(stated.by_key(in_dims), target, caller)
        for key, path in self._paths.items():
            if key in dims:
                value = self.arguments[path]
                self.arguments[path] = stated.with_hints(value, dims[key], caller=caller, path=path)


def _by_position_and_name(dims: Mapping[Any, Any], target: Any, caller: str) -> dict[Any, Any]:
    """Return each entry under both keys, since the caller may pass an argument either way."""
    parameters = inspect.signature(_function_of(target)).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    positional = [
        name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    both = dict(dims)
    for key, value in dims.items():
        if key in positional:
            both[positional.index(key)] = value
        elif key in range(len(positional)):
            both[positional[key]] = value
        elif key not in parameters:
            takes_any = (
                inspect.Parameter.VAR_KEYWORD
                if isinstance(key, str)
                else inspect.Parameter.VAR_POSITIONAL
            )
            if takes_any not in kinds:
                raise ValueError(
                    f"{caller}: in_dims has an entry for {key!r}, but the model's arguments are "
                    f"{list(parameters)}."
                )
    return both
