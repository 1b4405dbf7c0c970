"""What one torch call does with its operands: which it writes, and which must not move."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._loss.lazy.tensor import LazyTensor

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
_CONVOLUTIONS = [f"{kind}{dims}d" for kind in ("conv", "conv_transpose") for dims in (1, 2, 3)]
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# Where a layer's own operator has its weight. A name may have several forms, so the weight is the
# first of these operands that is of a floating-point or complex type.
_WEIGHTS: dict[str, tuple[Key, ...]] = {
    **dict.fromkeys(("linear", "prelu", "convolution", "conv_tbc", *_CONVOLUTIONS), ("weight", 1)),
    **dict.fromkeys(("bilinear", "layer_norm", "rms_norm", "group_norm"), ("weight", 2)),
    **dict.fromkeys(("batch_norm", "instance_norm"), ("weight", 1, "running_mean")),
    **dict.fromkeys(("embedding", "embedding_bag"), ("weight", 0, 1)),
    **dict.fromkeys(_RECURRENT, ("params", 3, 2)),
    **dict.fromkeys((f"{name}_cell" for name in _RECURRENT), ("w_ih", 2)),
    "multi_head_attention_forward": ("out_proj_weight", 11),
    "linear_cross_entropy": ("linear_weight", 1),
    "addmm": ("mat2", 2),
}
_ELEMENTWISE_LOSSES = (
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "soft_margin_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
# Operands that may be a 0-dim CPU tensor in forward, but not in backward.
_HOST_NUMBERS_IN_FORWARD_ONLY: dict[str, tuple[Key, ...]] = {
    **dict.fromkeys(_ELEMENTWISE_LOSSES, (0, 1, "input", "target")),
    **dict.fromkeys(("pow", "__pow__", "float_power"), (0, "input")),
    "__rpow__": (1,),
}
# A tensor of one of these types has no say in its operations.
BASE_TYPES = (Tensor, nn.Parameter)


def name_of(func: Any) -> str:
    """Return a function's name, without the overload of an operator."""
    return getattr(func, "__name__", "an operation").partition(".")[0]


def tensors_in(value: object) -> list[Tensor]:
    """Return a tensor in a list of its own, or the tensors that a list or a tuple holds."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [item for item in value if isinstance(item, Tensor)]
    return []


def device_of(tensor: Tensor) -> torch.device:
    """Return a tensor's device, unseen by a subclass that records or refuses such a question."""
    if type(tensor) in BASE_TYPES or torch.compiler.is_compiling():
        return tensor.device
    with _torch_private.without_function_modes():
        return tensor.device


def is_mixed(values: Iterable[object], device: torch.device | None = None) -> bool:
    """Return whether the tensors among ``values`` are on several devices, or not on ``device``."""
    for value in values:
        for tensor in tensors_in(value):
            if device is None:
                device = device_of(tensor)
            elif device_of(tensor) != device:
                return True
    return False


def has_own_operations(tensor: Tensor) -> bool:
    """Return whether a tensor's class defines its operations, perhaps across devices too."""
    own_classes = [cls for cls in type(tensor).__mro__ if cls not in BASE_TYPES]
    has_own_function = any("__torch_function__" in vars(cls) for cls in own_classes)
    return has_own_function or _torch_private.has_own_dispatch(tensor)


def can_move(tensor: Tensor) -> bool:
    """Return whether a tensor survives a copy. One with its own storage or ``to`` may not."""
    if memory.are_base_tensors([tensor]) or _torch_private.is_fake(tensor):
        return True
    if isinstance(tensor, LazyTensor):
        return True
    return type(tensor).to is Tensor.to and not _torch_private.has_own_dispatch(tensor)


class Call:
    """One call of a torch function, with its arguments."""

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func = func
        self.name = name_of(func)
        self.args = args
        self.kwargs = kwargs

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

    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self.operands()]

    def layer_weight(self) -> Tensor | None:
        """Return the weight, if this is the operator of a layer such as ``nn.Linear``."""
        operands = self.operands()
        for weight_key in _WEIGHTS.get(self.name, ()):
            for key, tensor in operands:
                if key != weight_key or not (tensor.is_floating_point() or tensor.is_complex()):
                    continue
                # GPT-2's linear layers call addmm, but so does much else.
                if self.name != "addmm" or isinstance(tensor, nn.Parameter):
                    return tensor
        return None

    def would_fail_in_backward(self) -> bool:
        """Return whether autograd will record a call whose backward refuses one of its numbers."""
        keys = _HOST_NUMBERS_IN_FORWARD_ONLY.get(self.name, ())
        if not any(tensor.is_cpu for key, tensor in self.operands() if key in keys):
            return False
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors())

    def written(self) -> list[Tensor]:
        """Return the operands that the call writes to."""
        keys: list[Key] = ["out", *_torch_private.written_arguments(self.func)]
        if self.kwargs.get("training") is not False:
            keys += _HIDDEN_WRITES.get(self.func, ())
        if self.func not in _HIDDEN_WRITES and "batch_norm" in self.name:
            keys += (3, 4, *_STATISTICS)
        if self.name.startswith("_fused_"):  # an optimizer's step
            keys += range(len(self.args))
        if _WRITES_FIRST.fullmatch(self.name) or self.kwargs.get("inplace") is True:
            keys += (0,) if self.args else ("self", "input", "tensor")
        if self.name in ("embedding", "embedding_bag") and self.kwargs.get("max_norm") is not None:
            keys += (1, "weight")
        return [tensor for key, tensor in self.operands() if key in keys]

    def by_element(self) -> "list[Call] | None":
        """Return a call for each position in the lists, if this is a list operation."""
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
        """Make the call, with each operand replaced by ``change(operand)``."""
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
