"""What one torch call does with its operands: which it writes, and which must not move."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory

Key = int | str  # a position or a keyword

# These mean something by their operands' devices, or take them one by one.
_LEFT_ALONE = re.compile(
    r"to|_?(foreach_)?copy_|\w+_as_?|new(_\w+)?|__set__|set_|is_set_to|is_same_size|result_type|"
    r"_has_compatible_shallow_copy_type|module_load|__setstate__|(as_)?tensor|asarray|"
    r"broadcast_tensors|atleast_\dd|backward|grad|_(pack_padded|pad_packed)_sequence|"
    r"_nested_view_from_jagged(_copy)?|"
    r"(all_gather|all_reduce|all_to_all|reduce_scatter)\w*"
)
_WRITES_FIRST = re.compile(
    r"\w*[^_]_|__(setitem|i(add|sub|mul|truediv|floordiv|div|mod|pow|and|or|xor|[lr]shift))__"
)
# Operands that are written although neither the name nor the schema says so.
_STATISTICS = ("running_mean", "running_var")
_HIDDEN_WRITES: dict[Any, tuple[Key, ...]] = {
    torch.nn.functional.batch_norm: (1, 2, *_STATISTICS),
    torch.nn.functional.instance_norm: (1, 2, *_STATISTICS),
    torch.instance_norm: (3, 4, *_STATISTICS),
    torch.batch_norm_update_stats: (1, 2, *_STATISTICS),
    torch.fused_moving_avg_obs_fake_quant: (3, 4, 5, 6),
}
# Integer operands that belong on the CPU, wherever the others are.
_HOST_OPERANDS: dict[str, tuple[Key, ...]] = {
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), (1, "batch_sizes")),
    "tensor_split": (1,),
}


def name_of(func: Any) -> str:
    """Without the overload of an operator."""
    return getattr(func, "__name__", "an operation").partition(".")[0]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value if isinstance(value, (list, tuple)) else ()
    return [item for item in items if isinstance(item, Tensor)]


def can_move(tensor: Tensor) -> bool:
    """A subclass with its own storage, side state or ``to`` may not survive a copy."""
    if memory.are_plain_types([tensor]) or _torch_private.is_fake(tensor):
        return True
    return type(tensor).to is Tensor.to and not _torch_private.has_own_dispatch(tensor)


class Call:
    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func, self.name, self.args, self.kwargs = func, name_of(func), args, kwargs

    @property
    def is_left_alone(self) -> bool:
        return _LEFT_ALONE.fullmatch(self.name) is not None

    def _arguments(self) -> Iterator[tuple[Key, Any]]:
        yield from enumerate(self.args)
        yield from self.kwargs.items()

    def _stays_on_host(self, key: Key, value: Any) -> bool:
        listed = key in _HOST_OPERANDS.get(self.name, ())
        return listed and isinstance(value, Tensor) and not value.is_floating_point()

    def operands(self) -> list[tuple[Key, Tensor]]:
        return [
            (key, tensor)
            for key, value in self._arguments()
            if not self._stays_on_host(key, value)
            for tensor in tensors_in(value)
        ]

    def written(self) -> list[Tensor]:
        keys: list[Key] = ["out", *_torch_private.written_arguments(self.func)]
        if self.kwargs.get("training") is not False:
            keys += _HIDDEN_WRITES.get(self.func, ())
        if self.func not in _HIDDEN_WRITES and "batch_norm" in self.name:
            keys += (3, 4, *_STATISTICS)
        if self.name.startswith("_fused_"):  # an optimizer's step
            keys += range(len(self.args))
        if _WRITES_FIRST.fullmatch(self.name) or self.kwargs.get("inplace") is True:
            keys += (0, "self", "input", "tensor") if not self.args else (0,)
        if self.kwargs.get("max_norm") is not None or self.name == "embedding_renorm_":
            keys += (1, "weight") if self.name in ("embedding", "embedding_bag") else ()
        return [tensor for key, tensor in self.operands() if key in keys]

    def by_element(self) -> "list[Call] | None":
        """A call for each position in the lists, if this is a list operation."""
        if not (self.name.startswith(("_foreach_", "_fused_")) and self.args):
            return None
        if not isinstance(self.args[0], (list, tuple)):
            return None
        count = len(self.args[0])

        def element(value: Any, index: int) -> Any:
            is_list = isinstance(value, (list, tuple)) or (
                isinstance(value, Tensor) and value.dim()
            )
            return value[index : index + 1] if is_list and len(value) == count else value

        return [
            Call(
                self.func,
                tuple(element(value, index) for value in self.args),
                {key: element(value, index) for key, value in self.kwargs.items()},
            )
            for index in range(count)
        ]

    def run(self, change: Callable[[Tensor], Tensor] | None = None) -> Any:
        """With each operand replaced by ``change(operand)``."""
        if change is None:
            return self.func(*self.args, **self.kwargs)

        def changed(key: Key, value: Any) -> Any:
            if self._stays_on_host(key, value) or not tensors_in(value):
                return value
            if isinstance(value, Tensor):
                return change(value)
            items = [change(item) if isinstance(item, Tensor) else item for item in value]
            return items if isinstance(value, list) else tuple(items)

        args = [changed(index, value) for index, value in enumerate(self.args)]
        return self.func(*args, **{key: changed(key, value) for key, value in self.kwargs.items()})
