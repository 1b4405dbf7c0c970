"""Types of torch's pytree, attributes of container subclasses, and leaves that hold tensors."""

import collections
import warnings

import pytest
import torch
from torch import nn
from torch.utils import _pytree
from transformers import BatchEncoding

import pydevsync

pytestmark = pytest.mark.filterwarnings("error::pydevsync.DeviceWarning")


class Box:
    def __init__(self, parts, label):
        self.parts = parts
        self.label = label


_pytree.register_pytree_node(
    Box, lambda box: ([box.parts], box.label), lambda children, label: Box(*children, label)
)


def test_a_type_of_torchs_registry_is_opened(devices):
    box = Box({"x": torch.arange(4.0)}, "a")
    assert pydevsync.migrate(box, devices[0]).parts["x"].device == devices[0]
    pieces = pydevsync.scatter(box, devices[:2])
    assert (pieces[1].parts["x"].tolist(), pieces[1].label) == ([2, 3], "a")
    assert pydevsync.all_reduce(pieces)[0].parts["x"].tolist() == [2, 4]
    with pytest.raises(ValueError, match="described by 'b'"):
        pydevsync.gather([box, Box(box.parts, "b")])


def test_a_registered_object_in_which_nothing_changes_stays_itself(devices):
    log = Box([1, 2], "a")
    assert pydevsync.migrate([log, torch.ones(1)], devices[0])[0] is log


@pytest.mark.slow
def test_a_registered_type_is_traced():
    def double(box):
        return pydevsync.migrate(box, "cpu", dtype=torch.float64).parts * 2

    result = torch.compile(double, backend="eager", fullgraph=True)(Box(torch.ones(1), "a"))
    assert result.dtype == torch.float64


class List(list):
    pass


class Tuple(tuple):
    pass


class Dict(dict):
    pass


class Deque(collections.deque):
    pass


class Named(collections.namedtuple("Named", "x")):
    pass


class Slotted(list):
    __slots__ = ("extra",)


SUBCLASSES = {
    "list": lambda x: List([x]),
    "tuple": lambda x: Tuple([x]),
    "deque": lambda x: Deque([x]),
    "namedtuple": Named,
    "slots": lambda x: Slotted([x]),
    "dict": lambda x: Dict({0: x}),
    "dict with the same key": lambda x: Dict({0: x, "extra": x + 1}),
    "UserDict": lambda x: collections.UserDict({0: x}),
}


@pytest.fixture(params=SUBCLASSES.values(), ids=SUBCLASSES)
def with_extra(request):
    """Makes a container of each subclass, with a tensor at index 0 and an attribute ``extra``."""

    def make(extra):
        container = request.param(torch.ones(2))
        container.extra = extra
        return container

    return make


def test_tensors_in_attributes_are_combined(with_extra):
    trees = [with_extra({"deep": [torch.full((2,), value)]}) for value in (1.0, 5.0)]
    total = pydevsync.all_reduce(trees)[1]
    assert type(total) is type(trees[0]) and len(total) == len(trees[0])
    assert (total[0].tolist(), total.extra["deep"][0].tolist()) == ([2, 2], [6, 6])
    assert pydevsync.gather(trees).extra["deep"][0].tolist() == [1, 1, 5, 5]


def test_a_tensor_in_an_attribute_moves(with_extra, devices):
    assert pydevsync.migrate(with_extra(torch.ones(1)), devices[0]).extra.device == devices[0]


def test_other_attributes_must_agree(with_extra):
    assert pydevsync.reduce([with_extra(7), with_extra(7)]).extra == 7
    with pytest.raises(ValueError, match=r"trees\[1\]\.extra is 5"):
        pydevsync.reduce([with_extra(1), with_extra(5)])
    with pytest.raises(ValueError, match="one structure"):
        pydevsync.reduce([with_extra(None), with_extra(torch.ones(1))])


def test_bookkeeping_comes_from_the_first_tree():
    trees = []
    for index in range(2):
        parent = Dict(child=BatchEncoding({"x": torch.ones(1)}))
        parent["child"].parent = parent
        parent["child"].lock = object()
        parent["child"]._encodings = [index]
        trees.append(parent)
    child = pydevsync.reduce(trees)["child"]
    assert child["x"].item() == 2 and child._encodings == [0]
    assert child.parent is trees[0] and child.lock is trees[0]["child"].lock


def test_another_name_for_an_item_stays_one(devices):
    batch = List([[torch.ones(1)]])
    batch.first = batch[0]
    moved = pydevsync.migrate(batch, devices[0])
    assert moved.first is moved[0]


class Movable:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Movable(self.x.to(device))


class InPlace(Movable):
    def to(self, device):
        self.x = self.x.to(device)


@pytest.mark.parametrize("cls", [Movable, InPlace])
def test_migrate_calls_to_once(devices, cls):
    batch = cls(torch.ones(1))
    first, again, same_class = pydevsync.migrate([batch, {"a": batch}, cls], devices[0])
    assert first.x.device == devices[0] and again["a"] is first and same_class is cls


def test_bad_input_is_refused_before_any_to(devices):
    batch = InPlace(torch.ones(1))
    with pytest.raises(pydevsync.DeviceMismatch):
        pydevsync.migrate([batch, torch.ones(1, device="meta")], devices[0])
    with pytest.raises(TypeError, match="floating dtype"):
        pydevsync.migrate(batch, devices[0], dtype=torch.int8)
    assert batch.x.is_cpu


def test_a_to_that_fails_is_an_error_only_beside_a_tensor(devices):
    class Quantity(Movable):
        def to(self, unit):
            raise TypeError(f"{unit} is no unit")

    length = Quantity(3.0)
    assert pydevsync.migrate(length, devices[0]) is length
    with pytest.raises(TypeError, match="no unit"):
        pydevsync.migrate(Quantity(torch.ones(1)), devices[0])


def test_an_object_that_was_not_cast_is_reported(devices):
    with pytest.warns(pydevsync.DeviceWarning, match="tree is a Movable.*was not cast"):
        pydevsync.migrate(Movable(torch.ones(1)), devices[0], dtype=torch.float16)


def test_a_module_is_left_where_it_is(devices):
    class Layer(nn.Linear):
        pass

    layer = Layer(1, 1)
    with pytest.warns(pydevsync.DeviceWarning, match="module's own to"):
        assert pydevsync.migrate([layer], devices[0])[0] is layer
    assert layer.weight.is_cpu


def all_reduce_in_place(tree, devices):
    pydevsync.all_reduce_([tree, tree])
    return tree


CALLS = {
    "migrate": lambda tree, devices: pydevsync.migrate(tree, devices[0]),
    "scatter": lambda tree, devices: pydevsync.scatter(tree, devices[:2])[0],
    "reduce": lambda tree, devices: pydevsync.reduce([tree, tree]),
    "all_reduce_": all_reduce_in_place,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_leaf_that_holds_a_tensor_warns_once(devices, name):
    class Holder:
        def __init__(self, content):
            self.parts = {"deep": [content, self]}

    empty = Holder(3)
    assert CALLS[name]({"a": empty}, devices)["a"] is empty
    holder = Holder(torch.ones(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert CALLS[name]({"a": holder}, devices)["a"] is holder
    (warning,) = caught
    assert warning.category is pydevsync.DeviceWarning and warning.filename == __file__
    assert str(warning.message).startswith(f"{name}: tree")
    assert "['a'] is a Holder that holds float32 (2,) on cpu" in str(warning.message)


def test_a_leaf_whose_tensors_have_arrived_is_not_reported(devices):
    pydevsync.migrate({torch.ones(1, device=devices[0])}, devices[0])


def test_data_parallel_passes_unknown_objects_untouched(devices):
    class Model(nn.Linear):
        def forward(self, x, shift):
            assert shift.x.is_cpu
            return super().forward(x) + shift.x.to(x.device), shift

    shift = InPlace(torch.ones(1))
    wrapper = pydevsync.DataParallel(Model(1, 1).to(devices[0]), devices[:2])
    _, returned = wrapper(torch.ones(4, 1), shift)
    assert returned is shift and shift.x.is_cpu
