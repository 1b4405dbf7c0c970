"""The arguments of a wrapper's call, by the paths under which they are split and remembered.

A *path* names an argument as errors and warnings do, such as ``args[0]`` or ``kwargs['mask']``.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from pydevsync import _tree
from pydevsync._batches import stated
from pydevsync._batches.hints import without_hints
from pydevsync._batches.split_rules import Arguments
from pydevsync._errors import DeviceMismatch

CALLER = "DataParallel"  # how errors and warnings begin

Args = tuple[object, ...]
Kwargs = dict[str, object]
_ArgumentKey = int | str  # a position or a name


def _function_of(target: Callable[..., object]) -> Callable[..., object]:
    return target.forward if isinstance(target, nn.Module) else target


def in_declared_order(kwargs: Kwargs, target: Callable[..., object]) -> Kwargs:
    """Return the keywords in the order of the target's parameters, with any others last.

    The first tensor gives the batch's length, which must not depend on how the call is written.
    """
    code = getattr(inspect.unwrap(_function_of(target)), "__code__", None)
    declared_names = getattr(code, "co_varnames", ())
    return {name: kwargs[name] for name in declared_names if name in kwargs} | kwargs


class Call:
    """The arguments of a call by their paths, and the way back to ``args`` and ``kwargs``."""

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self._paths: dict[_ArgumentKey, str] = {
            index: f"args[{index}]" for index in range(len(args))
        }
        self._paths |= {name: f"kwargs[{name!r}]" for name in kwargs}
        values = [*args, *kwargs.values()]
        self.arguments: dict[str, Any] = dict(zip(self._paths.values(), values, strict=True))

    def unpack(self, chunk: Arguments) -> tuple[Args, Kwargs]:
        """Return the ``args`` and ``kwargs`` for a chunk, which has the paths of this call."""
        args = [chunk[path] for key, path in self._paths.items() if isinstance(key, int)]
        kwargs = {key: chunk[path] for key, path in self._paths.items() if isinstance(key, str)}
        return tuple(args), kwargs

    def tensors(self) -> list[Tensor]:
        """Return the call's tensors, and refuse one without values, or a cyclic or endless nest."""
        tensors = []
        for path, value in self.arguments.items():
            leaves, spec = _tree.flatten(without_hints(value), CALLER, path)
            for index, leaf in enumerate(leaves):
                if not isinstance(leaf, Tensor):
                    continue
                if leaf.is_meta:
                    name = path + _tree.path_of(spec, index)
                    raise DeviceMismatch(
                        f"{CALLER}: {name} is on the meta device, so it has no values."
                    )
                tensors.append(leaf)
        return tensors

    def apply_in_dims(
        self,
        in_dims: int | Sequence[object] | Mapping[Any, object],
        target: Callable[..., object],
        caller: str = CALLER,
    ) -> None:
        """Put hints around the arguments that ``in_dims`` names, by position or by name."""
        dims: Mapping[_ArgumentKey, object]
        if isinstance(in_dims, int):
            dims = dict.fromkeys(self._paths, in_dims)
        else:
            dims = _by_position_and_name(stated.by_key(in_dims), target, caller)
        for key, path in self._paths.items():
            if key in dims:
                value = self.arguments[path]
                self.arguments[path] = stated.with_hints(value, dims[key], caller=caller, path=path)


def _by_position_and_name(
    dims: Mapping[Any, object], target: Callable[..., object], caller: str
) -> dict[_ArgumentKey, object]:
    """Return each entry under both keys, since the caller may pass an argument either way.

    Raises:
        ValueError: An entry is for an argument that the target does not take.
    """
    parameters = inspect.signature(_function_of(target)).parameters
    parameter_kinds = {parameter.kind for parameter in parameters.values()}
    takes_any_name = inspect.Parameter.VAR_KEYWORD in parameter_kinds
    takes_any_position = inspect.Parameter.VAR_POSITIONAL in parameter_kinds
    positional_names = [
        name
        for name, parameter in parameters.items()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    completed = dict(dims)
    for key, value in dims.items():
        if key in positional_names:
            completed[positional_names.index(key)] = value
        elif key in range(len(positional_names)):
            completed[positional_names[key]] = value
        elif key not in parameters:
            is_accepted = takes_any_name if isinstance(key, str) else takes_any_position
            if not is_accepted:
                raise ValueError(
                    f"{caller}: in_dims has an entry for {key!r}, but the model's arguments are "
                    f"{list(parameters)}."
                )
    return completed
