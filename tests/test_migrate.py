"""migrate, and the containers that it keeps."""

import collections
import dataclasses
import enum
import types
from collections.abc import Callable, Mapping
from typing import NamedTuple

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from transformers import BatchEncoding, DynamicCache
from transformers.modeling_outputs import CausalLMOutput

import pydevsync
from pydevsync import _devices, _tree
from pydevsync.testing import traffic
from support.numerics import STRIDES, assert_same, leaf, strided

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: torch.Tensor
    doubled: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "doubled", self.value * 2)


class Table(Mapping):
    """A mapping that cannot be rebuilt by calling its class with a dict."""

    def __init__(self, title, **items):
        self.title = title
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Box:
    def __init__(self, content, label):
        self.content = content
        self.label = label


pydevsync.register_tree_type(
    Box,
    flatten=lambda box: ([box.content], box.label),
    unflatten=lambda children, label: Box(*children, label),
)


def cache_of(x):
    cache = DynamicCache()
    cache.update(x.view(1, 1, 3, 1), x.view(1, 1, 3, 1), 0)
    return cache


def tensordict_of(x):
    return pytest.importorskip("tensordict").TensorDict({"a": x}, batch_size=[3])


class Annotated(dict):
    def __init__(self, extra):
        super().__init__(kind=Side.LEFT)
        self.extra = extra


class Doubling(collections.UserDict):
    def __getitem__(self, key):
        return self.data[key] * 2


class Hidden(Table):
    """A mapping whose items are in no attribute, so that only its constructor can rebuild it."""

    def __init__(self, items):
        self._get = lambda: items

    _items = property(lambda self: self._get())


class Side(tuple, enum.Enum):
    LEFT = (0, 1)


class Container(NamedTuple):
    make: Callable  # puts a tensor into a container
    read: Callable  # takes it out again
    is_intact: Callable = lambda container: True  # whether all else in the container is as it was


CONTAINERS = {
    "attribute of a dict": Container(
        Annotated, lambda c: c.extra, is_intact=lambda c: c["kind"] is Side.LEFT
    ),
    "UserDict": Container(lambda x: Doubling(a=x), lambda c: c["a"] / 2),
    "opaque Mapping": Container(lambda x: Hidden({"a": x}), lambda c: c["a"]),
    "namedtuple": Container(
        lambda x: Pair(x, "s"), lambda c: c.first, is_intact=lambda c: c.second == "s"
    ),
    "frozen dataclass": Container(Frozen, lambda c: c.doubled / 2),
    "defaultdict": Container(
        lambda x: collections.defaultdict(list, a=x),
        lambda c: c["a"],
        is_intact=lambda c: c["new"] == [],
    ),
    "OrderedDict": Container(lambda x: collections.OrderedDict(a=x), lambda c: c["a"]),
    "Mapping": Container(
        lambda x: Table("t", a=x), lambda c: c["a"], is_intact=lambda c: c.title == "t"
    ),
    "proxy": Container(lambda x: types.MappingProxyType({"a": x}), lambda c: c["a"]),
    "namespace": Container(lambda x: types.SimpleNamespace(a=x), lambda c: c.a),
    "deque": Container(
        lambda x: collections.deque([x], 4), lambda c: c[0], is_intact=lambda c: c.maxlen == 4
    ),
    "torch.max": Container(lambda x: x[None].max(0), lambda c: c.values),
    "BatchEncoding": Container(lambda x: BatchEncoding({"input_ids": x}), lambda c: c.input_ids),
    "ModelOutput": Container(
        lambda x: CausalLMOutput(logits=x),
        lambda c: c.logits,
        is_intact=lambda c: c.logits is c["logits"],
    ),
    "cache": Container(
        cache_of,
        lambda c: c.layers[0].keys.flatten(),
        is_intact=lambda c: c.layers[0].device == c.layers[0].keys.device,
    ),
    "TensorDict": Container(tensordict_of, lambda c: c["a"]),
    "registered": Container(
        lambda x: Box(x, "l"), lambda c: c.content, is_intact=lambda c: c.label == "l"
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_keep_their_type(devices, name):
    make, read, is_intact = CONTAINERS[name]
    x = torch.randn(3)
    before = make(x)
    (after,) = pydevsync.migrate([before], devices[1])
    assert type(after) is type(before)
    assert (read(after).device, read(before).device) == (devices[1], x.device)
    assert_same(read(after), x)
    assert is_intact(before) and is_intact(after)


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_keep_their_type_through_a_cast(name):
    make, read, is_intact = CONTAINERS[name]
    x = torch.randn(3)
    before = make(x)
    after = pydevsync.migrate(before, "cpu", dtype=torch.float64)
    assert type(after) is type(before) and is_intact(after)
    assert_same(read(after), x.double())
    assert_same(read(before), x)


def test_a_cast_changes_the_dtype_that_a_cache_notes():
    cache = cache_of(torch.ones(3))
    cache.layers[0].dtype = torch.float32  # not every version of transformers sets it
    (layer,) = pydevsync.migrate(cache, "cpu", dtype=torch.float16).layers
    assert (layer.keys.dtype, layer.dtype) == (torch.float16, torch.float16)
    assert cache.layers[0].dtype == torch.float32


def test_caches_on_different_devices_are_joined(devices):
    caches = pydevsync.broadcast(cache_of(torch.ones(3)), devices[:2])
    (layer,) = pydevsync.gather(caches, devices[2]).layers
    assert (layer.keys.shape[0], layer.device) == (2, devices[2])


def test_a_tensor_moves_once_and_what_need_not_move_stays_itself(devices):
    x = torch.randn(3)
    there = torch.ones(2, device=devices[0])
    other = object()
    moved = pydevsync.migrate([x, {"again": x}, there, other, torch.Size([2])], devices[0])
    assert moved[0] is moved[1]["again"] and moved[2] is there and moved[3] is other
    assert type(moved[4]) is torch.Size


@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.parametrize("route", ["up", "down", "across"])
def test_strides_and_dtypes(devices, small_pieces, backend, strides, route):
    source, target = {
        "up": ("cpu", devices[1]),
        "down": (devices[1], "cpu"),
        "across": devices[:2],
    }[route]
    dtypes = [torch.bool, torch.uint8, torch.float64, torch.bfloat16, torch.complex64]
    leaves = [
        strided(torch.randint(9, shape).to(dtype).to(source), strides)
        for dtype in dtypes
        for shape in [(), (0, 2), (3, 5), (2, 3, 4, 2), (31, 40)]
    ]
    for dtype in (None, torch.float32):
        moved = pydevsync.migrate(leaves, target, dtype=dtype, non_blocking=True)
        expected = [x.to(target, dtype if x.is_floating_point() else None) for x in leaves]
        assert_same(moved, expected)
        for result, by_torch in zip(moved, expected, strict=True):
            if result.numel():
                assert result.stride() == by_torch.stride()


@pytest.mark.virtual
def test_small_leaves_travel_together_and_arrive_apart(devices):
    dtypes = [torch.float32, torch.int64, torch.bfloat16] * 80
    leaves = [torch.ones(7, dtype=dtype, device=devices[0]) for dtype in dtypes]
    pydevsync.migrate(leaves, devices[1])
    with traffic() as moved:
        results = pydevsync.migrate(leaves, devices[1])
    assert (moved.copies, moved.host_waits) == (1, 0)
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in results)
    # If the results shared a version counter, this write would make the backward pass raise.
    product = (leaf(7, device=devices[1]) * results[0]).sum()
    results[3].add_(1)
    product.backward()


@pytest.mark.virtual
@pytest.mark.parametrize("length", [64, 1 << 18])
@pytest.mark.parametrize(
    ("old_dtype", "new_dtype"), [(torch.float64, torch.float16), (torch.float16, torch.float64)]
)
def test_a_cast_is_made_where_it_sends_fewer_bytes(devices, length, old_dtype, new_dtype):
    with traffic() as moved:
        pydevsync.migrate(torch.ones(length, dtype=old_dtype), devices[0], dtype=new_dtype)
    assert moved.bytes == 2 * length


def test_gradients_go_back_and_separate_graphs_stay_separate(devices):
    a = leaf(3)
    b = leaf(3, device=devices[0])
    unused = leaf(3)
    moved = pydevsync.migrate([a.exp(), b.exp(), a, unused], devices[1], dtype=torch.float64)
    (moved[0] + moved[2]).sum().backward()
    moved[1].sum().backward()
    torch.testing.assert_close([a.grad, b.grad, unused.grad], [a.exp() + 1, b.exp(), None])


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(devices):
    packed = pack_sequence([torch.ones(2, 3), torch.ones(4, 3)], enforce_sorted=False)
    moved = pydevsync.migrate(packed, devices[0])
    assert moved.data.device == moved.sorted_indices.device == devices[0]
    assert moved.batch_sizes.is_cpu


class Tagged(torch.Tensor):
    pass


def test_conjugate_negated_and_subclass_tensors(devices):
    z = torch.randn(3, dtype=torch.complex64)
    leaves = [z.conj(), z.conj().imag, z.real.clone().as_subclass(Tagged), z]
    moved = pydevsync.migrate(leaves, devices[0])
    assert type(moved[2]) is Tagged and {t.device for t in moved} == {devices[0]}
    assert [t.tolist() for t in moved] == [t.tolist() for t in leaves]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sparse_and_quantized_tensors(device):
    x = torch.eye(3)
    leaves = [x.to_sparse(), x.to_sparse_csr(), torch.quantize_per_tensor(x, 0.5, 0, torch.qint8)]
    for moved in (
        pydevsync.migrate(leaves, device, dtype=torch.float64),
        pydevsync.broadcast(leaves, [device])[0],
    ):
        assert [t.layout for t in moved] == [t.layout for t in leaves]
        coo, csr, quantized = moved
        for values in (coo.to_dense(), csr.to_dense(), quantized.dequantize()):
            assert values.tolist() == x.tolist()


def test_a_dtype_that_the_target_lacks(devices, monkeypatch):
    monkeypatch.setitem(_devices._LACKED_DTYPES, devices[0].type, (torch.float64,))
    tree = {"x": [torch.ones(2).double()]}
    with pytest.raises(TypeError, match=r"tree\['x'\]\[0\] is float64 .* has no float64"):
        pydevsync.migrate(tree, devices[0])
    assert pydevsync.migrate(tree, devices[0], dtype=torch.float32)["x"][0].tolist() == [1, 1]


def test_bad_nests_are_refused_at_once():
    cyclic = []
    cyclic.append({"self": cyclic})
    deep = torch.ones(1)
    for _ in range(_tree.MAX_DEPTH):
        deep = [deep]
    doubling = [torch.ones(1)]
    for _ in range(60):
        doubling = [doubling, doubling]
    pydevsync.migrate(deep, "cpu")
    for nest, words in [(cyclic, "holds itself"), ([deep], "100 deep"), (doubling, "10,000,000")]:
        with pytest.raises(ValueError, match=words):
            pydevsync.migrate(nest, "cpu")
    with pytest.raises(TypeError, match="floating dtype"):
        pydevsync.migrate(deep, "cpu", dtype=torch.int32)
    with pytest.raises(pydevsync.DeviceMismatch, match=r"tree\.second is on the meta"):
        pydevsync.migrate(Pair(1, torch.ones(1, device="meta")), "cpu")
