"""Builds one replica from a survey."""

import collections
import functools
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._parallel.quantized import is_quantized_weight
from pydevsync._parallel.survey import ObjectGraph, cell_value, state_of

# Where a hook of accelerate keeps its device, which may be a bare index.
HOOK_DEVICE = "execution_device"
Setter = Callable[[Tensor | None], None]


class _Globals(dict[str, Any]):
    """Some global variables replaced, and the others read live."""

    def __init__(self, original: dict[str, Any], replaced: dict[str, Any]) -> None:
        kept = {key: original[key] for key in ("__builtins__", "__name__") if key in original}
        super().__init__(kept | replaced)
        self.original = original

    def __missing__(self, name: str) -> Any:
        return self.original[name]


def _give_attributes(attributes: dict[str, Any], weight: Tensor | None) -> None:
    """Give a quantized weight the replica's own scales."""
    if weight is not None:
        weight.__dict__ = attributes


class Copy:
    """``root`` is the replica, with ``tensors[id(t)]`` wherever the model has the tensor t.

    New tensors can be put in the places of those. If one is in a place that cannot be assigned to,
    such as a tuple, ``refillable`` is False.
    """

    def __init__(
        self, survey: ObjectGraph, device: torch.device, tensors: Mapping[int, Tensor]
    ) -> None:
        self._survey = survey
        self._device = device
        self._tensors = tensors
        self.made: dict[int, Any] = {}
        # Each slot ends with the id of the model's tensor. Nearly all are in dicts.
        self._dict_slots: list[tuple[dict[Any, Any], Any, int]] = []
        self._other_slots: list[tuple[Setter, int]] = []
        self.refillable = True
        self._unfilled: list[tuple[Any, Any]] = []
        self.root: nn.Module = self._copy(survey.root)
        for key, tensor in survey.tensors.items():
            if is_quantized_weight(tensor):
                assign = functools.partial(_give_attributes, self._copy(vars(tensor)))
                self._other_slots.append((assign, key))
                assign(tensors[key])
        while self._unfilled:  # a loop, since a chain of modules may be longer than the stack
            self._fill(*self._unfilled.pop())
        del self._tensors

    def refill(self, tensors: Mapping[int, Tensor]) -> None:
        for holder, name, key in self._dict_slots:
            holder[name] = tensors[key]
        for assign, key in self._other_slots:
            assign(tensors[key])

    def release(self) -> None:
        """Put None in the places of the tensors."""
        for holder, name, _ in self._dict_slots:
            holder[name] = None
        for assign, _ in self._other_slots:
            assign(None)

    def _copy(self, value: Any) -> Any:
        key = id(value)
        if key in self._tensors:
            self.refillable = False
            return self._tensors[key]
        if key not in self._survey.copied:
            if self._survey.names_primary_device(value):
                return type(value)(self._device)
            return value
        if key not in self.made:
            self.made[key] = made = self._create(value)
            self._unfilled.append((made, value))
        return self.made[key]

    def _create(self, value: Any) -> Any:
        """Return a new object like ``value``. A mutable one starts empty, so that cycles end."""
        copy = self._copy
        cls: Any = type(value)
        if isinstance(value, types.CellType):
            return types.CellType()
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(copy(value.__func__), copy(value.__self__))
        if isinstance(value, types.BuiltinMethodType):
            return getattr(copy(value.__self__), value.__name__)
        if isinstance(value, weakref.ref):
            return weakref.ref(copy(value()))
        if isinstance(value, functools.partial):
            keywords = {name: copy(item) for name, item in value.keywords.items()}
            return functools.partial.__new__(
                cls, copy(value.func), *map(copy, value.args), **keywords
            )
        if isinstance(value, tuple):
            items = list(map(copy, value))
            return cls(items) if hasattr(value, "n_sequence_fields") else tuple.__new__(cls, items)
        if isinstance(value, torch.jit.ScriptModule):
            self.refillable = False
            return _torch_private.replicate_script_module(value, copy)
        if isinstance(value, collections.deque):
            return collections.deque(maxlen=value.maxlen)
        bases = collections.OrderedDict, dict, list, set, types.SimpleNamespace, object
        base: Any = next(base for base in bases if isinstance(value, base))
        return base.__new__(cls)

    def _function(self, value: types.FunctionType) -> types.FunctionType:
        names = {name: self._copy(item) for name, item in self._survey.globals_of(value).items()}
        has_own_globals = bool(names) or id(value) in self._survey.isolated_functions
        made = types.FunctionType(
            code=value.__code__,
            globals=_Globals(value.__globals__, names) if has_own_globals else value.__globals__,
            name=value.__name__,
            argdefs=value.__defaults__ and tuple(map(self._copy, value.__defaults__)),
            closure=value.__closure__ and tuple(map(self._copy, value.__closure__)),
        )
        made.__kwdefaults__ = {k: self._copy(v) for k, v in (value.__kwdefaults__ or {}).items()}
        made.__module__ = value.__module__
        return made

    def _put(self, assign: Callable[..., None], holder: Any, key: Any, value: Any) -> None:
        if id(value) in self._tensors:
            if type(holder) is dict and assign is dict.__setitem__:
                self._dict_slots.append((holder, key, id(value)))
            else:
                self._other_slots.append((functools.partial(assign, holder, key), id(value)))
            assign(holder, key, self._tensors[id(value)])
        elif type(value) is int and key == HOOK_DEVICE:
            assign(holder, key, self._device)
        else:
            assign(holder, key, self._copy(value))

    def _fill(self, made: Any, value: Any) -> None:
        if isinstance(
            value, (types.MethodType, types.BuiltinMethodType, weakref.ref, torch.jit.ScriptModule)
        ):
            return
        if isinstance(value, types.CellType):
            return self._put(setattr, made, "cell_contents", cell_value(value))
        if isinstance(value, dict):
            base: Any = (
                collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            )
            for key, item in base.items(value):
                self._put(
                    base.__setitem__, made, key if type(key) is str else self._copy(key), item
                )
            if isinstance(value, collections.defaultdict):
                made.default_factory = value.default_factory
        elif isinstance(value, (list, collections.deque)):
            made.extend(value)
            for index, item in enumerate(value):
                self._put(type(made).__setitem__, made, index, item)
        elif isinstance(value, set):
            made.update(map(self._copy, value))
        state = state_of(value)
        in_dict = state is getattr(value, "__dict__", None)
        for name, item in state.items():
            if in_dict:
                self._put(dict.__setitem__, vars(made), name, item)
            else:
                self._put(object.__setattr__, made, name, item)
        if isinstance(value, nn.Module):
            _torch_private.mark_replica(made)
