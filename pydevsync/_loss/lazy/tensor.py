"""A tensor whose values are computed when an operator first reads them.

Autograd treats it as any other tensor, so hooks, custom functions and DDP all work. Only the
arithmetic below autograd is deferred.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends.interface import LossOptions
from pydevsync._loss.lazy.values import Input, Value
from pydevsync._loss.sources import Source
from pydevsync._transport.links import move

aten = torch.ops.aten
_T = TypeVar("_T")
_Lazy = TypeVar("_Lazy", bound="LazyTensor")

# The names of the methods that change only a tensor's device or dtype.
MOVES_AND_CASTS = frozenset(
    ["to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type", "type_as"]
)
# These reach the memory without an operator, or refuse a subclass.
_NEED_ORDINARY_TENSOR = frozenset(
    [
        *("numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_"),
        *("__array__", "__dlpack__", "__cuda_array_interface__", "__repr__", "__format__"),
        *("__deepcopy__", "__reduce_ex__"),
    ]
)

_is_deferring = contextvars.ContextVar("is_deferring", default=False)
# The name of the outermost torch function that is running, which is blamed for a build.
_reader = contextvars.ContextVar[str | None]("reader", default=None)


@contextlib.contextmanager
def _temporarily_set(variable: contextvars.ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def deferring() -> contextlib.AbstractContextManager[None]:
    """Defer the operators that take a lazy tensor in the block. None may write to it."""
    return _temporarily_set(_is_deferring, True)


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


def operands_of_type(cls: type[_T], operands: Any) -> list[_T]:
    """Return the operands of a call that are of a type, in the order of ``map_operands``."""
    if type(operands) is dict:
        operands = list(operands.values())
    if type(operands) in (list, tuple):
        return [match for operand in operands for match in operands_of_type(cls, operand)]
    return [operands] if isinstance(operands, cls) else []


class _ReadContext(Protocol):
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _Read(torch.autograd.Function):
    """The identity, from a lazy tensor to an ordinary one."""

    @staticmethod
    def forward(ctx: _ReadContext, lazy: "LazyTensor", reader: str) -> Tensor:
        ctx.save_for_backward(lazy)
        return lazy.value.build(reader).detach()

    @staticmethod
    def backward(ctx: _ReadContext, grad_output: Tensor) -> tuple[Tensor, None]:
        # This raises if the lazy tensor, and with it the ordinary one, has been written to.
        (_,) = ctx.saved_tensors
        return grad_output, None


class LazyTensor(Tensor):
    """A tensor without memory of its own, which stands for a ``Value``.

    A move, a cast or an alias of it is lazy too, and so is the result of any operator inside
    ``deferring``. Any other operator builds it.
    """

    value: Value

    @classmethod
    def from_value(cls: type[_Lazy], value: Value, layout: Tensor, device: torch.device) -> _Lazy:
        """Return the tensor for a value. ``layout`` has its dtype, shape and strides."""
        tensor = _torch_private.new_unallocated(cls, layout, device)
        tensor.value = value
        return tensor

    @classmethod
    def join(cls, pieces: Sequence[Tensor], dim: int, device: torch.device) -> Tensor:
        """Concatenate the outputs of a model's replicas or micro-batches, without reading them."""
        moved = [move(piece, device) for piece in pieces]
        with deferring():
            return torch.cat(moved, dim)

    def as_ordinary(self, reader: str) -> Tensor:
        """Build the value, and return it as a tensor of no subclass, whose gradient flows to this.

        ``reader`` says what needs it, as for ``Value.build``.
        """
        return _Read.apply(self, reader)

    def as_source(self, options: LossOptions) -> tuple[Source, LossOptions] | None:
        """Return a source and options that give a loss these logits unbuilt, if there are any."""
        return None

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = name_of(func)
        kwargs = kwargs or {}
        with _torch_private.without_subclass_functions():
            if name in _NEED_ORDINARY_TENSOR and isinstance(args[0], LazyTensor):
                lazy, *others = args
                ordinary = lazy.value.build(name).detach().requires_grad_(lazy.requires_grad)
                return func(ordinary, *others, **kwargs)
            if name in MOVES_AND_CASTS:
                with deferring():
                    return func(*args, **kwargs)
            with _temporarily_set(_reader, _reader.get() or name):
                return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if _is_deferring.get():
            # Inference mode does not take composite operators apart, as autograd does.
            result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        with _torch_private.without_function_modes():
            lazy_operands = operands_of_type(LazyTensor, (args, kwargs))
            are_unbuilt = all(operand.value.tensor is None for operand in lazy_operands)
            if are_unbuilt and (_is_deferring.get() or _is_alias(func, args)):
                return _defer(func, args, kwargs, lazy_operands)
            return _build_and_run(func, args, kwargs, lazy_operands)


_torch_private.never_compile_alone(LazyTensor.__torch_function__)
_torch_private.never_compile_alone(LazyTensor.__torch_dispatch__)


def build_if_lazy(value: _T, reader: str) -> _T | Tensor:
    """Return a lazy tensor as an ordinary one, and any other value as it is."""
    return value.as_ordinary(reader) if isinstance(value, LazyTensor) else value


def _is_alias(func: object, args: tuple[Any, ...]) -> bool:
    """Return whether a call is one that autograd makes to give a tensor another history."""
    if func is aten.view.default:
        tensor, shape = args
        return tuple(shape) == tensor.shape
    return func is aten.detach.default


def _on_meta(operand: object) -> object:
    """Return a tensor's shape, strides and offset on the meta device, or any other operand."""
    if not isinstance(operand, Tensor):
        return operand
    last_offset = operand.storage_offset()
    for length, stride in zip(operand.shape, operand.stride(), strict=True):
        last_offset += max(length - 1, 0) * stride
    storage = torch.empty(last_offset + 1, dtype=operand.dtype, device="meta")
    return storage.as_strided(operand.shape, operand.stride(), operand.storage_offset())


def _layout_of_result(
    func: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """Return a meta tensor with the dtype, the shape and the strides of an operator's result."""
    if func is aten.index.Tensor:
        # A mask's values decide the shape, so the index must really run. It leaves the last
        # dimension alone, so it can run on a tensor in which that one is empty.
        source, indices = args
        without_classes = torch.empty((*source.shape[:-1], 0), device=source.device)
        token_shape = func(without_classes, indices).shape[:-1]
        return torch.empty((*token_shape, source.shape[-1]), dtype=source.dtype, device="meta")
    if "device" in kwargs:
        kwargs = {**kwargs, "device": torch.device("meta"), "pin_memory": None}
    return func(*map_operands(_on_meta, args), **map_operands(_on_meta, kwargs))


def _keep_operand(operand: object) -> object:
    """Return what a deferred call holds for an operand: a lazy tensor's value, or else a copy.

    Ordinary tensors are small here, and may change before the call runs.
    """
    if isinstance(operand, LazyTensor):
        return operand.value
    return operand.clone() if isinstance(operand, Tensor) else operand


def _restore_operand(kept: object) -> object:
    """Return the operand for what ``_keep_operand`` gave, once any value has been built."""
    return kept.tensor if isinstance(kept, Value) else kept


def _defer(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lazy_operands: Sequence[LazyTensor]
) -> Tensor:
    """Return the result of an aten operator as a lazy tensor, without running the operator."""
    kept_args = map_operands(_keep_operand, args)
    kept_kwargs = map_operands(_keep_operand, kwargs)
    layout = _layout_of_result(func, args, kwargs)
    first = lazy_operands[0]

    device = kwargs.get("device") or first.device
    # A device without an index becomes the current one, as it does for a real tensor.
    device = torch.empty(0, device=device).device
    if "device" in kwargs:
        # A copy to the CPU must be complete when it is read, which is at once.
        kept_kwargs.update(device=device, non_blocking=False)

    def compute() -> Tensor:
        built_args = map_operands(_restore_operand, kept_args)
        built_kwargs = map_operands(_restore_operand, kept_kwargs)
        result = func(*built_args, **built_kwargs)
        if func.is_view or result.stride() == layout.stride():
            return result
        return result.new_empty_strided(layout.shape, layout.stride()).copy_(result)

    value = Value(compute, parents=[operand.value for operand in lazy_operands])
    # A view shares the version counter of its base, which a tensor of inference mode lacks.
    is_inference = first.is_inference() if func.is_view else torch.is_inference_mode_enabled()
    with torch.inference_mode(is_inference):
        return type(first).from_value(value, layout, device)


def _build_and_run(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lazy_operands: Sequence[LazyTensor]
) -> object:
    """Run an aten operator on the built values of its lazy operands."""
    reader = _reader.get() or func.overloadpacket.__name__

    def build(operand: object) -> object:
        return operand.value.build(reader) if isinstance(operand, LazyTensor) else operand

    result = func(*map_operands(build, args), **map_operands(build, kwargs))
    for operand in lazy_operands:
        tensor = operand.value.build(reader)
        # An operator such as unsqueeze_ changes the layout of the value, but not of its wrapper.
        if tensor.shape != operand.shape or tensor.stride() != operand.stride():
            template = type(operand).from_value(operand.value, tensor, tensor.device)
            _torch_private.take_layout(operand, template)
        # An operator that works in place returns its operand.
        if result is tensor:
            return operand
    return result


class _MakeLazy(torch.autograd.Function):
    """The identity, from an ordinary tensor to a lazy one."""

    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        value = Value(Tensor.detach, inputs=[Input(tensor)])
        return LazyTensor.from_value(value, tensor, tensor.device)

    @staticmethod
    def backward(ctx: object, grad_output: Tensor) -> Tensor:
        return grad_output


def with_lazy_moves(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor as one whose moves and casts are made only if they are read."""
    return _MakeLazy.apply(tensor)
