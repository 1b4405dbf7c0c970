"""What the ranks check of their agreement: its cost once warm, its memory, and going without it.

A call is warm if the group has had one like it before. A round is one exchange of headers or
pickles between all ranks.
"""

import collections
import contextlib
import os
import pickle
from unittest import mock

import torch
import torch.distributed as dist

from pydevsync import distributed
from pydevsync.distributed import _agreement, _channel, _group, _messages
from support.collectives import CONCATENATING, NAMES, REDUCING, WITH_ONE_INPUT
from support.numerics import assert_near, assert_same, exact

_LOSS_DIMS = {"loss over the batch": 0, "loss over the classes": 1}
STEPS = [*NAMES, *_LOSS_DIMS]


def unchecked():
    return mock.patch.dict(os.environ, PYDEVSYNC_CHECK_RANKS="0")


@contextlib.contextmanager
def counting():
    """Count the pickles that are made or read, and the rounds of messages, inside the block."""
    counts = collections.Counter()
    with (
        mock.patch.object(pickle, "dumps", wraps=pickle.dumps) as dumps,
        mock.patch.object(pickle, "loads", wraps=pickle.loads) as loads,
        mock.patch.object(_channel, "gather_bytes", wraps=_channel.gather_bytes) as rounds,
    ):
        yield counts
    counts.update(pickles=dumps.call_count + loads.call_count, rounds=rounds.call_count)


def _collective_step(name, rows, device, group):
    member = dist.get_rank(group)
    if name in CONCATENATING:
        rows += member
    tree = {
        "x": torch.ones(rows, 3, device=device, requires_grad=True),
        "count": torch.ones(rows, dtype=torch.int64, device=device),
        "tag": "same",
    }
    if member > 0:
        tree = None if name in WITH_ONE_INPUT else dict(reversed(tree.items()))
    getattr(distributed, name)(tree, group=group)["x"].sum().backward()


def _loss_step(dim, rows, device, group):
    own_rows = rows + dist.get_rank(group) if dim == 0 else rows
    classes = 5 if dim == 0 else 5 * dist.get_world_size(group)
    loss = distributed.sharded_cross_entropy(
        torch.ones(own_rows, 5, device=device, requires_grad=True),
        torch.zeros(own_rows, dtype=torch.int64, device=device),
        dim=dim,
        weight=torch.ones(classes, device=device),
        normalizer=torch.full((), rows, device=device),
        group=group,
    )
    loss.backward()


def run_step(step, rows, device, group):
    """Run one of ``STEPS`` forward and backward. The ranks differ in all the ways that they may."""
    if step in _LOSS_DIMS:
        _loss_step(_LOSS_DIMS[step], rows, device, group)
    else:
        _collective_step(step, rows, device, group)


def a_warm_call_sends_one_header(step, device, group=None):
    """So does the backward pass of a collective. New lengths make no difference."""
    rounds_per_step = 1 if step in _LOSS_DIMS else 2
    run_step(step, 4, device, group)
    with counting() as counts:
        run_step(step, 4, device, group)
        run_step(step, 7, device, group)
    assert counts == {"pickles": 0, "rounds": 2 * rounds_per_step}, counts


def _tree_with_rotated_keys(device):
    """Return a tree whose mappings list their keys in an order that depends on the rank."""
    rank = dist.get_rank()

    def rotated(mapping):
        items = collections.deque(mapping.items())
        items.rotate(-(rank + 1))
        return items

    def values(start):
        return torch.full((dist.get_world_size(),), start + rank, device=device)

    inner = collections.OrderedDict(rotated({2: values(10.0), "2": [values(20.0), "text"]}))
    return dict(rotated({"b": values(30.0), "note": 7, "c": inner, "a": values(40.0)}))


def keys_in_any_order(device):
    def tensors_of(tree):
        return [tree["c"][2], tree["c"]["2"][0], tree["b"], tree["a"]]

    for name in NAMES:
        collective = getattr(distributed, name)
        tree = _tree_with_rotated_keys(device)
        result = collective(tree)
        assert list(result) == list(tree)
        assert (result["note"], result["c"]["2"][1]) == (7, "text")
        assert_same(tensors_of(result), collective(tensors_of(tree)))

    tree = _tree_with_rotated_keys(device)
    expected = distributed.all_reduce(tensors_of(tree))
    distributed.all_reduce_(tree)
    assert_same(tensors_of(tree), expected)

    sent = {"z": torch.ones(2, device=device), "note": 1.5, "a": ({3: torch.zeros(1).long()}, None)}
    received = distributed.broadcast(sent if dist.get_rank() == 0 else None)
    assert list(received) == list(sent)
    assert_same([received["z"], received["a"][0]], [sent["z"], sent["a"][0]])
    assert (received["note"], received["a"][1]) == (1.5, None)


def keys_in_any_order_unchecked(device):
    with unchecked():
        keys_in_any_order(device)


def python_values_are_never_stale(device):
    """Values that are equal, or were sent before, must not be taken for one another."""
    is_sender = dist.get_rank() == 0
    for value in (1, 1.0, True, 0.0, -0.0, "1", {1}, {2}, {1}):
        received = distributed.broadcast([value] if is_sender else None)
        assert repr(received) == repr([value])
        if not is_sender and isinstance(value, set):
            received[0].add("a change that the next call must not see")
    for factory in (int, list):
        sent = collections.defaultdict(factory, x=torch.ones(1, device=device))
        assert distributed.broadcast(sent if is_sender else None).default_factory is factory


def forgetting_keeps_the_ranks_in_step(device):
    """With room for few messages, and more lengths than a header holds, they are often resent."""
    rank = dist.get_rank()
    size = dist.get_world_size()
    with (
        mock.patch.object(_messages, "_MAX_KNOWN_MESSAGES", size + 1),
        mock.patch.object(_agreement, "_MAX_AGREEMENTS", rank + 1),
    ):
        for first_length in (0, 1, 0, 2, 2, 1, 5, 0):
            lengths = [first_length, *range(3, size + 2)]
            pieces = [torch.full((lengths[rank], 1), rank, device=device)] * 30
            expected = torch.arange(size).repeat_interleave(torch.tensor(lengths)).unsqueeze(1)
            assert_same(distributed.all_gather(pieces), [expected] * 30)
            state = _group._states[dist.group.WORLD]
            assert len(state.messages._known) <= size + 1
            assert len(state.agreements) <= rank + 1
    long_text = "x" * (5000 + rank)
    with mock.patch.object(_messages, "_MAX_KNOWN_BYTES", 4000):
        assert distributed.broadcast([long_text]) == ["x" * 5000]
    assert state.messages._bytes <= 4000


def unchecked_reductions_send_no_header(device, group=None):
    member = dist.get_rank(group)
    generator = torch.Generator().manual_seed(0)
    inputs = torch.rand(dist.get_world_size(group), 2, 3, generator=generator)
    own = inputs[member].to(device, copy=True)
    distributed.all_reduce(own, group=group)

    # The first rank takes the fast path for one tensor, and the others the general one.
    key = 0 if member == 0 else "x"
    tree = [own] if member == 0 else {"x": own}
    overwritten = own.clone() if member == 0 else own.t().contiguous().t()
    with unchecked(), counting() as counts:
        total = distributed.all_reduce(tree, group=group)[key]
        mean = distributed.all_reduce(own.bfloat16(), op="mean", group=group)
        distributed.all_reduce_(overwritten, group=group)
        for name in REDUCING:
            getattr(distributed, name)([own, own.long()], group=group)

    assert counts == {"pickles": 0, "rounds": 0}
    assert_near(total, exact(inputs).sum(0))
    assert_near(mean, exact(inputs.bfloat16()).mean(0))
    assert_near(overwritten, exact(inputs).sum(0))
    assert overwritten._version > 0
    assert_same(own, inputs[member])


def unchecked_calls_follow_changing_shapes(device, group=None):
    """The others' shapes may change while this rank's stay."""
    member = dist.get_rank(group)
    size = dist.get_world_size(group)
    with unchecked():
        for changing_length in (1, 3, 0):
            own_length = changing_length if member == size - 1 else 1
            joined = distributed.all_gather(torch.ones(own_length, device=device), group=group)
            assert len(joined) == size - 1 + changing_length
            sent = torch.ones(changing_length, device=device) if member == 0 else None
            assert len(distributed.broadcast(sent, group=group)) == changing_length
