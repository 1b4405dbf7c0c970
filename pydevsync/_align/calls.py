"""What one torch call does with its operands: which it writes, and which must not move.

An *operand* is a tensor that is an argument, or an item of an argument that is a list or a tuple.
A *key* is an argument's position or keyword. The tables here list both, since either may be used.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._align.arguments import Args, Kwargs, TorchFunction
from pydevsync._backends import memory
from pydevsync._loss.lazy.tensor import LazyTensor

Key = int | str

# A tensor of one of these types overrides none of its operations.
BASE_TYPES = (Tensor, nn.Parameter)

# These functions mean something by their operands' devices, or take the operands one by one.
_NEVER_ALIGNED = re.compile(
    r"""
      to | _?(foreach_)?copy_ | (as_)?tensor | asarray  # copies
    | \w+_as_? | new(_\w+)?  # an operand is only a template, as in view_as
    | __set__ | set_ | module_load | __setstate__  # the data of a tensor is replaced
    | is_set_to | is_same_size | result_type | _has_compatible_shallow_copy_type  # questions
    | broadcast_tensors | atleast_\dd  # one result for each operand
    | backward | grad
    | _(pack_padded|pad_packed)_sequence | _nested_view_from_jagged(_copy)?
    | (all_gather|all_reduce|all_to_all|reduce_scatter)\w*
    """,
    re.VERBOSE,
)
# Names such as add_, __iadd__ and __setitem__. These write to their first operand.
_IN_PLACE = re.compile(
    r"\w*[^_]_|__(setitem|i(add|sub|mul|truediv|floordiv|div|mod|pow|and|or|xor|[lr]shift))__"
)

_RUNNING_STATISTICS = ("running_mean", "running_var")
# Operands that are written although neither the name nor the schema says so.
_UNDECLARED_WRITES: dict[TorchFunction, tuple[Key, ...]] = {
    F.batch_norm: (1, 2, *_RUNNING_STATISTICS),
    F.instance_norm: (1, 2, *_RUNNING_STATISTICS),
    torch.instance_norm: (3, 4, *_RUNNING_STATISTICS),
    torch.batch_norm_update_stats: (1, 2, *_RUNNING_STATISTICS),
    # The running minimum and maximum, the scale and the zero point.
    torch.fused_moving_avg_obs_fake_quant: (3, 4, 5, 6),
}
# The same, for any other function that has "batch_norm" in its name.
_NATIVE_BATCH_NORM_WRITES = (3, 4, *_RUNNING_STATISTICS)

_EMBEDDINGS = ("embedding", "embedding_bag")
_RECURRENT_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_RECURRENT_CELLS = ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")
_CONVOLUTIONS = (
    "convolution",
    "conv_tbc",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
)
_ELEMENTWISE_LOSSES = (
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "soft_margin_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)

# Integer operands that belong on the CPU, wherever the others are.
_CPU_OPERAND_KEYS: dict[str, tuple[Key, ...]] = {
    **dict.fromkeys(_RECURRENT_LAYERS, (1, "batch_sizes")),
    "tensor_split": (1,),
}
# Where a layer's own operator has its weight. A name may have several forms, so the weight is the
# first of these operands that is of a floating-point or complex type.
_WEIGHT_KEYS: dict[str, tuple[Key, ...]] = {
    **dict.fromkeys(("linear", "prelu", *_CONVOLUTIONS), ("weight", 1)),
    **dict.fromkeys(("bilinear", "layer_norm", "rms_norm", "group_norm"), ("weight", 2)),
    **dict.fromkeys(("batch_norm", "instance_norm"), ("weight", 1, "running_mean")),
    **dict.fromkeys(_EMBEDDINGS, ("weight", 0, 1)),
    **dict.fromkeys(_RECURRENT_LAYERS, ("params", 3, 2)),
    **dict.fromkeys(_RECURRENT_CELLS, ("w_ih", 2)),
    "multi_head_attention_forward": ("out_proj_weight", 11),
    "linear_cross_entropy": ("linear_weight", 1),
    "addmm": ("mat2", 2),
}
# Operands that may be a 0-dim CPU tensor in forward, but not in backward.
_CPU_SCALARS_IN_FORWARD_ONLY: dict[str, tuple[Key, ...]] = {
    **dict.fromkeys(_ELEMENTWISE_LOSSES, (0, 1, "input", "target")),
    **dict.fromkeys(("pow", "__pow__", "float_power"), (0, "input")),
    "__rpow__": (1,),
}


def _name_of(func: TorchFunction) -> str:
    """Return a function's name, without the overload of an operator."""
    name, _, _overload = getattr(func, "__name__", "an operation").partition(".")
    return name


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


def size_in_bytes(tensor: Tensor) -> int:
    """Return the number of bytes that a move of this tensor copies."""
    if tensor.is_sparse:
        return sum(map(size_in_bytes, _torch_private.sparse_parts(tensor)))
    return tensor.numel() * tensor.element_size()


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

    def __init__(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> None:
        self.func = func
        self.name = _name_of(func)
        self.args = args
        self.kwargs = kwargs

    @property
    def is_never_aligned(self) -> bool:
        return _NEVER_ALIGNED.fullmatch(self.name) is not None

    def _arguments(self) -> Iterator[tuple[Key, object]]:
        yield from enumerate(self.args)
        yield from self.kwargs.items()

    def _stays_on_cpu(self, key: Key, value: object) -> bool:
        is_listed = key in _CPU_OPERAND_KEYS.get(self.name, ())
        return is_listed and isinstance(value, Tensor) and not value.is_floating_point()

    def operands(self) -> list[tuple[Key, Tensor]]:
        """Return each operand after its key, except those that belong on the CPU."""
        return [
            (key, tensor)
            for key, value in self._arguments()
            if not self._stays_on_cpu(key, value)
            for tensor in tensors_in(value)
        ]

    def tensors(self) -> list[Tensor]:
        """Return the operands without their keys."""
        return [tensor for _, tensor in self.operands()]

    def layer_weight(self) -> Tensor | None:
        """Return the weight, if this is the operator of a layer such as ``nn.Linear``."""
        operands = self.operands()
        for weight_key in _WEIGHT_KEYS.get(self.name, ()):
            for key, tensor in operands:
                if key != weight_key or not (tensor.is_floating_point() or tensor.is_complex()):
                    continue
                # GPT-2's linear layers call addmm, but so does much else.
                if self.name != "addmm" or isinstance(tensor, nn.Parameter):
                    return tensor
        return None

    def would_fail_in_backward(self) -> bool:
        """Return whether autograd will record a call whose backward refuses a CPU scalar of it."""
        keys = _CPU_SCALARS_IN_FORWARD_ONLY.get(self.name, ())
        if not any(tensor.is_cpu for key, tensor in self.operands() if key in keys):
            return False
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors())

    def written_tensors(self) -> list[Tensor]:
        """Return the operands that the call writes to."""
        keys: list[Key] = ["out", *_torch_private.written_arguments(self.func)]
        if self.func in _UNDECLARED_WRITES:
            if self.kwargs.get("training") is not False:
                keys += _UNDECLARED_WRITES[self.func]
        elif "batch_norm" in self.name:
            keys += _NATIVE_BATCH_NORM_WRITES
        if self.name.startswith("_fused_"):  # an optimizer's step
            keys += range(len(self.args))
        if _IN_PLACE.fullmatch(self.name) or self.kwargs.get("inplace") is True:
            keys += (0,) if self.args else ("self", "input", "tensor")
        # With max_norm, an embedding rescales the rows of its weight that it looks up.
        if self.name in _EMBEDDINGS and self.kwargs.get("max_norm") is not None:
            keys += (1, "weight")
        return [tensor for key, tensor in self.operands() if key in keys]

    def split_by_element(self) -> "list[Call] | None":
        """Return a call for each position in the lists of a foreach or fused operator, or None."""
        if not (self.name.startswith(("_foreach_", "_fused_")) and self.args):
            return None
        first_list = self.args[0]
        if not isinstance(first_list, (list, tuple)):
            return None
        length = len(first_list)

        def element_of(value: object, index: int) -> object:
            is_scalar = isinstance(value, Tensor) and value.dim() == 0
            if isinstance(value, (list, tuple, Tensor)) and not is_scalar and len(value) == length:
                return value[index : index + 1]
            return value

        calls = []
        for index in range(length):
            args = tuple(element_of(value, index) for value in self.args)
            kwargs = {name: element_of(value, index) for name, value in self.kwargs.items()}
            calls.append(Call(self.func, args, kwargs))
        return calls

    def run(self) -> Any:
        """Make the call as it is."""
        return self.func(*self.args, **self.kwargs)

    def run_with(self, replace: Callable[[Tensor], Tensor]) -> Any:
        """Make the call, with ``replace(operand)`` in place of each operand."""

        def replace_in(key: Key, value: object) -> object:
            if isinstance(value, Tensor):
                return value if self._stays_on_cpu(key, value) else replace(value)
            if not isinstance(value, (list, tuple)) or not tensors_in(value):
                return value
            items = [replace(item) if isinstance(item, Tensor) else item for item in value]
            return items if isinstance(value, list) else tuple(items)

        args = [replace_in(position, value) for position, value in enumerate(self.args)]
        kwargs = {name: replace_in(name, value) for name, value in self.kwargs.items()}
        return self.func(*args, **kwargs)
