"""A tensor whose values are computed when an operator first reads them.

Autograd treats it as any other tensor, so hooks, custom functions and DDP all work. Only the
arithmetic below autograd is put off.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends.interface import LossOptions
from pydevsync._loss.lazy.values import Input, Value
from pydevsync._loss.sources import Source
from pydevsync._transport.links import move

aten = torch.ops.aten
Lazy = TypeVar("Lazy", bound="LazyTensor")

MOVES_AND_CASTS = frozenset(
    ["to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type", "type_as"]
)
# These reach the memory without an operator, or refuse a subclass.
_NEED_A_PLAIN_TENSOR = frozenset(
    [
        *("numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_"),
        *("__array__", "__dlpack__", "__cuda_array_interface__", "__repr__", "__format__"),
        *("__deepcopy__", "__reduce_ex__"),
    ]
)

_is_deferring = contextvars.ContextVar("is_deferring", default=False)
_reader = contextvars.ContextVar[str | None]("reader", default=None)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def deferring() -> contextlib.AbstractContextManager[None]:
    """Put off the operators that take a lazy tensor in the block. None may write to it."""
    return _setting(_is_deferring, True)


def name_of(function: Any) -> str:
    """Return the name of a torch function, or of the property whose getter it is."""
    name = getattr(function, "__name__", "a function")
    if name != "__get__":
        return name
    descriptor = function.__self__
    return getattr(descriptor, "fget", descriptor).__name__


def map_operands(function: Callable[[Any], Any], operands: Any) -> Any:
    """Apply a function to each operand of a call, also inside lists, tuples and keywords."""
    if type(operands) in (list, tuple):
        return type(operands)([map_operands(function, operand) for operand in operands])
    if type(operands) is dict:
        return {name: map_operands(function, operand) for name, operand in operands.items()}
    return function(operands)


def operands_of_type(kind: type, operands: Any) -> list[Any]:
    """Return the operands of a call that are of a type, in the order of ``map_operands``."""
    if type(operands) is dict:
        operands = list(operands.values())
    if type(operands) in (list, tuple):
        return [found for operand in operands for found in operands_of_type(kind, operand)]
    return [operands] if isinstance(operands, kind) else []


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: "LazyTensor", reader: str) -> Tensor:
        ctx.save_for_backward(lazy)
        return lazy.value.build(reader).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        # This raises if the lazy tensor, and with it the plain one, has been written to.
        (_,) = ctx.saved_tensors
        return grad_output, None


class LazyTensor(Tensor):
    """A move, a cast or a view of it is lazy too. Any other operator builds it."""

    value: Value

    @classmethod
    def of(cls: type[Lazy], value: Value, layout: Tensor, device: torch.device) -> Lazy:
        """Return the tensor for a value. ``layout`` has its dtype, shape and strides."""
        tensor = _torch_private.new_unallocated(cls, layout, device)
        tensor.value = value
        return tensor

    @classmethod
    def join(cls, pieces: Sequence[Any], dim: int, device: torch.device) -> Tensor:
        """Concatenate the outputs of a model's replicas or micro-batches, without reading them."""
        moved = [move(piece, device) for piece in pieces]
        with deferring():
            return torch.cat(moved, dim)

    def plain(self, reader: str) -> Tensor:
        """Return an ordinary tensor with the same memory, whose gradient flows to this one."""
        return _Read.apply(self, reader)

    def as_source(self, options: LossOptions) -> tuple[Source, LossOptions] | None:
        """Return a source and options that give a loss these logits unbuilt, if there are any."""
        return None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = name_of(func)
        kwargs = kwargs or {}
        with _torch_private.without_subclass_functions():
            if name in _NEED_A_PLAIN_TENSOR and isinstance(args[0], LazyTensor):
                plain = args[0].value.build(name).detach()
                return func(plain.requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
            if name in MOVES_AND_CASTS:
                with deferring():
                    return func(*args, **kwargs)
            with _setting(_reader, _reader.get() or name):
                return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_deferring.get():
            # Inference mode does not take composite operators apart, as autograd does.
            result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        with _torch_private.without_function_modes():
            lazy = operands_of_type(LazyTensor, (args, kwargs))
            is_unbuilt = all(each.value.tensor is None for each in lazy)
            if is_unbuilt and (_is_deferring.get() or _is_alias(func, args)):
                return _defer(func, args, kwargs, lazy)
            return _run(func, args, kwargs, lazy)


_torch_private.never_compile_alone(LazyTensor.__torch_function__)
_torch_private.never_compile_alone(LazyTensor.__torch_dispatch__)


def build_if_lazy(value: Any, reader: str) -> Any:
    """Return a lazy tensor as an ordinary one, and any other value as it is."""
    return value.plain(reader) if isinstance(value, LazyTensor) else value


def _is_alias(func: Any, args: tuple[Any, ...]) -> bool:
    """Return whether a call is one that autograd makes to give a tensor another history."""
    if func is aten.view.default:
        return tuple(args[1]) == args[0].shape
    return func is aten.detach.default


def _on_meta(operand: Any) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    steps = zip(operand.shape, operand.stride(), strict=True)
    size = 1 + operand.storage_offset() + sum(max(length - 1, 0) * step for length, step in steps)
    storage = torch.empty(size, dtype=operand.dtype, device="meta")
    return storage.as_strided(operand.shape, operand.stride(), operand.storage_offset())


def _layout_of_result(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if func is aten.index.Tensor:
        # A mask's values decide the shape. The last dimension is not indexed.
        source, indices = args
        hollow = torch.empty((*source.shape[:-1], 0), device=source.device)
        shape = *func(hollow, indices).shape[:-1], source.shape[-1]
        return torch.empty(shape, dtype=source.dtype, device="meta")
    if "device" in kwargs:
        kwargs = {**kwargs, "device": torch.device("meta"), "pin_memory": None}
    return func(*map_operands(_on_meta, args), **map_operands(_on_meta, kwargs))


def _defer(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lazy: Sequence[LazyTensor]
) -> Tensor:
    def keep(operand: Any) -> Any:
        """Return the value of a lazy operand. Other tensors are small, and may change."""
        if isinstance(operand, LazyTensor):
            return operand.value
        return operand.clone() if isinstance(operand, Tensor) else operand

    kept = map_operands(keep, (args, kwargs))
    layout = _layout_of_result(func, args, kwargs)

    def built(operand: Any) -> Any:
        return operand.tensor if isinstance(operand, Value) else operand

    def compute() -> Tensor:
        args, kwargs = map_operands(built, kept)
        result = func(*args, **kwargs)
        if func.is_view or result.stride() == layout.stride():
            return result
        return result.new_empty_strided(layout.shape, layout.stride()).copy_(result)

    device = kwargs.get("device") or lazy[0].device
    # A device without an index becomes the present one, as it does for a real tensor.
    device = torch.empty(0, device=device).device
    if "device" in kwargs:
        # A download must be complete when it is read, which is at once.
        kept[1].update(device=device, non_blocking=False)
    value = Value(compute, parents=[each.value for each in lazy])
    # A view shares the version counter of its base, which a tensor of inference mode lacks.
    is_inference = lazy[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
    with torch.inference_mode(is_inference):
        return type(lazy[0]).of(value, layout, device)


def _run(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lazy: Sequence[LazyTensor]
) -> Any:
    reader = _reader.get() or func.overloadpacket.__name__

    def built(operand: Any) -> Any:
        return operand.value.build(reader) if isinstance(operand, LazyTensor) else operand

    result = func(*map_operands(built, args), **map_operands(built, kwargs))
    for operand in lazy:
        tensor = built(operand)
        if (tensor.shape, tensor.stride()) != (operand.shape, operand.stride()):
            _torch_private.take_layout(
                operand, type(operand).of(operand.value, tensor, tensor.device)
            )
        if result is tensor:
            return operand
    return result


class _Stored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        value = Value(Tensor.detach, inputs=[Input(tensor)])
        return LazyTensor.of(value, tensor, tensor.device)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return grad_output


def with_lazy_moves(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor as one whose moves and casts are made only if they are read."""
    return _Stored.apply(tensor)
