"""Builds the Python objects of one replica from the model's object graph.

``copy.deepcopy`` cannot do this: it shares functions, so a closure would keep the model's weights.
"""

import collections
import functools
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._parallel.contents import cell_value, state_of
from pydevsync._parallel.object_graph import ObjectGraph
from pydevsync._parallel.quantized import is_quantized_weight

# The attribute in which a hook of accelerate keeps its device, which may be a bare index.
HOOK_DEVICE = "execution_device"
# The copy of one of these is complete as soon as it is created.
_CREATED_WHOLE = (types.MethodType, types.BuiltinMethodType, weakref.ref, torch.jit.ScriptModule)
# The first of these that an object is an instance of allocates its copy.
_BUILTIN_BASES = (collections.OrderedDict, dict, list, set, types.SimpleNamespace, object)


class _DictSlot(NamedTuple):
    """An entry of one of the replica's dicts that holds a tensor. Nearly all tensors are in one."""

    holder: dict[object, Tensor | None]
    key: object
    tensor_id: int  # of the model's tensor


class _SetterSlot(NamedTuple):
    """Any other place in the replica that holds a tensor, and can be assigned to."""

    assign: Callable[[Tensor | None], None]
    tensor_id: int  # of the model's tensor


class _OverriddenGlobals(dict[str, object]):
    """The globals of a function's copy: some have other values, and the rest are read live."""

    def __init__(self, original: dict[str, object], overrides: dict[str, object]) -> None:
        # The interpreter reads these two without calling ``__missing__``.
        required = {key: original[key] for key in ("__builtins__", "__name__") if key in original}
        super().__init__(required | overrides)
        self.original = original

    def __missing__(self, name: str) -> object:
        return self.original[name]


def _set_weight_attributes(attributes: dict[str, object], weight: Tensor | None) -> None:
    """Give a quantized weight the replica's own scales."""
    if weight is not None:
        weight.__dict__ = attributes


class ModelCopy:
    """A copy of a model's objects, which remembers where its tensors are so as to replace them.

    Args:
        device: What the copy names wherever the model names its own device.
        tensors: The tensor to put in the place of each of the model's, by the id of that one.

    Attributes:
        root: The copy of the model.
        objects: The copy of each object, by the id of the original.
        can_refill: False if a tensor is in a place that cannot be assigned to, such as a tuple.
    """

    def __init__(
        self, object_graph: ObjectGraph, device: torch.device, tensors: Mapping[int, Tensor]
    ) -> None:
        self._object_graph = object_graph
        self._device = device
        self._tensors = tensors
        self.objects: dict[int, object] = {}
        self.can_refill = True
        self._dict_slots: list[_DictSlot] = []
        self._setter_slots: list[_SetterSlot] = []
        self._unfilled: list[object] = []  # the originals whose copies are still empty
        self.root: nn.Module = self._copy(object_graph.root)
        for tensor_id, tensor in object_graph.tensors.items():
            if is_quantized_weight(tensor):
                assign = functools.partial(_set_weight_attributes, self._copy(vars(tensor)))
                self._setter_slots.append(_SetterSlot(assign, tensor_id))
                assign(tensors[tensor_id])
        # This is a loop, since a chain of modules may be longer than recursion allows.
        while self._unfilled:
            original = self._unfilled.pop()
            self._fill(self.objects[id(original)], original)
        del self._tensors  # or ``release`` would free nothing

    def refill(self, tensors: Mapping[int, Tensor]) -> None:
        """Put other tensors in the places of the present ones."""
        for holder, key, tensor_id in self._dict_slots:
            holder[key] = tensors[tensor_id]
        for assign, tensor_id in self._setter_slots:
            assign(tensors[tensor_id])

    def release(self) -> None:
        """Put None in the places of the tensors."""
        for holder, key, _ in self._dict_slots:
            holder[key] = None
        for assign, _ in self._setter_slots:
            assign(None)

    def _copy(self, original: object) -> Any:
        """Return what the replica holds in the place of a value, which may be that very value."""
        original_id = id(original)
        if original_id in self._tensors:
            # A tensor in a place that can be assigned to goes through ``_store`` instead.
            self.can_refill = False
            return self._tensors[original_id]
        if original_id not in self._object_graph.ids_to_copy:
            if self._object_graph.names_primary_device(original):
                device_or_str: Callable[[torch.device], object] = type(original)
                return device_or_str(self._device)
            return original
        if original_id not in self.objects:
            self.objects[original_id] = self._create(original)
            self._unfilled.append(original)
        return self.objects[original_id]

    def _create(self, original: object) -> object:
        """Return a new object like ``original``. A mutable one starts empty, so that cycles end."""
        cls: Any = type(original)
        if isinstance(original, types.CellType):
            return types.CellType()
        if isinstance(original, types.FunctionType):
            return self._create_function(original)
        if isinstance(original, types.MethodType):
            return types.MethodType(self._copy(original.__func__), self._copy(original.__self__))
        if isinstance(original, types.BuiltinMethodType):
            return getattr(self._copy(original.__self__), original.__name__)
        if isinstance(original, weakref.ref):
            return weakref.ref(self._copy(original()))
        if isinstance(original, functools.partial):
            kwargs = {name: self._copy(value) for name, value in original.keywords.items()}
            function = self._copy(original.func)
            args = map(self._copy, original.args)
            return functools.partial.__new__(cls, function, *args, **kwargs)
        if isinstance(original, tuple):
            items = list(map(self._copy, original))
            # A struct sequence, such as the result of ``torch.max``, refuses ``tuple.__new__``.
            is_struct_sequence = hasattr(original, "n_sequence_fields")
            return cls(items) if is_struct_sequence else tuple.__new__(cls, items)
        if isinstance(original, torch.jit.ScriptModule):
            self.can_refill = False
            return _torch_private.replicate_script_module(original, self._copy)
        if isinstance(original, collections.deque):
            return collections.deque(maxlen=original.maxlen)
        base: Any = next(base for base in _BUILTIN_BASES if isinstance(original, base))
        return base.__new__(cls)

    def _create_function(self, original: types.FunctionType) -> types.FunctionType:
        """Return a function with the same code, and copies of its closure, defaults and globals."""
        overrides = {
            name: self._copy(value)
            for name, value in self._object_graph.globals_to_copy(original).items()
        }
        global_variables = original.__globals__
        if overrides or id(original) in self._object_graph.isolated_function_ids:
            global_variables = _OverriddenGlobals(original.__globals__, overrides)
        function = types.FunctionType(
            code=original.__code__,
            globals=global_variables,
            name=original.__name__,
            argdefs=self._copy_each(original.__defaults__),
            closure=self._copy_each(original.__closure__),
        )
        keyword_defaults = original.__kwdefaults__ or {}
        function.__kwdefaults__ = {
            name: self._copy(value) for name, value in keyword_defaults.items()
        }
        function.__module__ = original.__module__
        return function

    def _copy_each(self, originals: tuple[object, ...] | None) -> tuple[Any, ...] | None:
        return None if originals is None else tuple(map(self._copy, originals))

    def _fill(self, copy: object, original: object) -> None:
        """Give an empty copy the items and attributes of its original."""
        if isinstance(original, _CREATED_WHOLE):
            return
        if isinstance(original, types.CellType):
            self._store(setattr, copy, "cell_contents", cell_value(original))
            return
        self._fill_items(copy, original)
        attributes = state_of(original)
        are_in_dict = attributes is getattr(original, "__dict__", None)
        for name, value in attributes.items():
            if are_in_dict:
                self._store(dict.__setitem__, vars(copy), name, value)
            else:
                self._store(object.__setattr__, copy, name, value)
        if isinstance(copy, nn.Module):
            _torch_private.mark_replica(copy)

    def _fill_items(self, copy: Any, original: object) -> None:
        """Give an empty container the items of its original. Any other object has none."""
        if isinstance(original, dict):
            # The methods of a subclass may check or convert the items.
            is_ordered = isinstance(original, collections.OrderedDict)
            base: Any = collections.OrderedDict if is_ordered else dict
            for key, item in base.items(original):
                # A name stays as it is, even if it is that of the model's device.
                copied_key = key if type(key) is str else self._copy(key)
                self._store(base.__setitem__, copy, copied_key, item)
            if isinstance(original, collections.defaultdict):
                copy.default_factory = original.default_factory
        elif isinstance(original, (list, collections.deque)):
            copy.extend(original)
            for index, item in enumerate(original):
                self._store(type(copy).__setitem__, copy, index, item)
        elif isinstance(original, set):
            copy.update(map(self._copy, original))

    def _store(
        self, assign: Callable[..., None], holder: object, key: object, original: object
    ) -> None:
        """Call ``assign(holder, key, copy)``, and remember the place if the copy is a tensor."""
        original_id = id(original)
        if original_id in self._tensors:
            if type(holder) is dict and assign is dict.__setitem__:
                self._dict_slots.append(_DictSlot(holder, key, original_id))
            else:
                setter = functools.partial(assign, holder, key)
                self._setter_slots.append(_SetterSlot(setter, original_id))
            assign(holder, key, self._tensors[original_id])
        elif type(original) is int and key == HOOK_DEVICE:
            assign(holder, key, self._device)
        else:
            assign(holder, key, self._copy(original))
