"""What workers check of the ranks' agreement: its cost once warm, its memory, and going without."""

import collections
import contextlib
import functools
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pydevsync import distributed
from pydevsync.distributed import _agreement, _channel, _group, _messages
from support.collectives import NAMES, REDUCING
from support.numerics import assert_near, assert_same, exact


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


def step(name, group, device, rows):
    """Run a collective forward and backward. The ranks differ in all the ways that they may."""
    me = dist.get_rank(group)
    if "gather" in name or name == "all_to_all":
        rows += me
    items = [
        ("x", torch.ones(rows, 3, device=device, requires_grad=True)),
        ("count", torch.ones(rows, dtype=torch.int64, device=device)),
        ("tag", "same"),
    ]
    tree = dict(items[::-1] if me else items)
    if me and name in ("broadcast", "scatter"):
        tree = None
    getattr(distributed, name)(tree, group=group)["x"].sum().backward()


def loss_step(dim, group, device, rows):
    me, size = dist.get_rank(group), dist.get_world_size(group)
    shard = torch.ones(rows + me if dim == 0 else rows, 5, device=device, requires_grad=True)
    labels = torch.zeros(len(shard), dtype=torch.int64, device=device)
    options = {
        "weight": torch.ones(5 if dim == 0 else 5 * size, device=device),
        "normalizer": torch.full((), rows, device=device),
    }
    distributed.sharded_cross_entropy(shard, labels, dim=dim, group=group, **options).backward()


def all_steps(group, device):
    """Yield each kind of step, with the rounds of messages that it takes."""
    for name in NAMES:
        yield functools.partial(step, name, group, device), 2
    for dim in (0, 1):
        yield functools.partial(loss_step, dim, group, device), 1


def warm_calls_send_one_header(group=None, device="cpu"):
    for run, rounds in all_steps(group, device):
        run(rows=4)
        with counting() as counts:
            run(rows=4)
            run(rows=7)
        assert counts == {"pickles": 0, "rounds": 2 * rounds}, (run, counts)


def keys_in_any_order(device="cpu"):
    me, size = dist.get_rank(), dist.get_world_size()

    def tree_of(rank, turn):
        def turned(items):
            return items[turn % len(items) :] + items[: turn % len(items)]

        def values(start):
            return torch.full((size,), start + rank, device=device)

        inner = collections.OrderedDict(turned([(2, values(10.0)), ("2", [values(20.0), "text"])]))
        return dict(turned([("b", values(30.0)), ("note", 7), ("c", inner), ("a", values(40.0))]))

    def tensors(tree):
        return [tree["c"][2], tree["c"]["2"][0], tree["b"], tree["a"]]

    for name in NAMES:
        collective = getattr(distributed, name)
        tree = tree_of(me, turn=me + 1)
        result = collective(tree)
        assert list(result) == list(tree)
        assert (result["note"], result["c"]["2"][1]) == (7, "text")
        assert_same(tensors(result), collective(tensors(tree)))

    tree = tree_of(me, turn=me + 1)
    expected = distributed.all_reduce(tensors(tree))
    distributed.all_reduce_(tree)
    assert_same(tensors(tree), expected)

    sent = {"z": torch.ones(2, device=device), "note": 1.5, "a": ({3: torch.zeros(1).long()}, None)}
    received = distributed.broadcast(None if me else sent)
    assert list(received) == list(sent)
    assert_same([received["z"], received["a"][0]], [sent["z"], sent["a"][0]])
    assert (received["note"], received["a"][1]) == (1.5, None)


def python_values_are_never_stale():
    me = dist.get_rank()
    for value in (1, 1.0, True, 0.0, -0.0, "1", {1}, {2}, {1}):
        received = distributed.broadcast(None if me else [value])
        assert repr(received) == repr([value])
        if me and isinstance(value, set):
            received[0].add("a change that the next call must not see")
    for factory in (int, list):
        sent = collections.defaultdict(factory, x=torch.ones(1))
        assert distributed.broadcast(None if me else sent).default_factory is factory


def forgetting_keeps_the_ranks_in_step():
    """With room for few messages, and more lengths than a header holds, they are often resent."""
    me, size = dist.get_rank(), dist.get_world_size()
    group = dist.new_group()
    with (
        mock.patch.object(_messages, "_MAX_KNOWN_MESSAGES", size + 1),
        mock.patch.object(_agreement, "_MAX_AGREEMENTS", me + 1),
    ):
        for first in (0, 1, 0, 2, 2, 1, 5, 0):
            lengths = [first, *range(3, size + 2)]
            pieces = [torch.full((lengths[me], 1), me)] * 30
            expected = torch.arange(size).repeat_interleave(torch.tensor(lengths)).unsqueeze(1)
            assert_same(distributed.all_gather(pieces, group=group), [expected] * 30)
            state = _group._states[group]
            assert len(state.messages._known) <= size + 1
            assert len(state.agreements) <= me + 1
    large = "x" * (me + 5000)
    with mock.patch.object(_messages, "_MAX_KNOWN_BYTES", 4000):
        assert distributed.broadcast([large], group=group) == ["x" * 5000]
    assert state.messages._bytes <= 4000


def unchecked_calls(group=None, device="cpu"):
    me, size = dist.get_rank(group), dist.get_world_size(group)
    terms = torch.rand(size, 2, 3, generator=torch.Generator().manual_seed(0))
    own = terms[me].to(device)
    distributed.all_reduce(own, group=group)
    with unchecked():
        # The first rank takes the short way for one tensor, and the others the general one.
        strided = own.t().contiguous().t() if me else own.clone()
        with counting() as counts:
            total = distributed.all_reduce({"x": own} if me else [own], group=group)
            mean = distributed.all_reduce(own.bfloat16(), op="mean", group=group)
            distributed.all_reduce_(strided, group=group)
            for name in REDUCING:
                getattr(distributed, name)([own, own.long()], group=group)
        assert counts == {"pickles": 0, "rounds": 0}
        assert_near(total["x" if me else 0], exact(terms).sum(0))
        assert_near(mean, exact(terms.bfloat16()).mean(0))
        assert_near(strided, exact(terms).sum(0))
        assert strided._version > 0
        assert_same(own, terms[me])

        # The others' shapes may change while this rank's stay.
        for last in (1, 3, 0):
            length = last if me == size - 1 else 1
            joined = distributed.all_gather(torch.ones(length, device=device), group=group)
            assert len(joined) == size - 1 + last
            sent = None if me else torch.ones(last, device=device)
            assert len(distributed.broadcast(sent, group=group)) == last


def unchecked_disagreements():
    me = dist.get_rank()
    group = dist.new_group()
    with mock.patch.dict(os.environ, PYDEVSYNC_CHECK_RANKS=str(me)):
        for _ in range(2):
            with pytest.raises(ValueError, match="disagree on PYDEVSYNC_CHECK_RANKS"):
                distributed.all_reduce(torch.ones(1), group=group)
    with unchecked():
        with pytest.raises(ValueError, match="dtype or shape"):
            distributed.all_reduce(torch.ones(1 + me), group=group)
        assert _group._states[group].channel.has_own_backend
        pair = [torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=me == 0)]
        with pytest.raises(ValueError, match="which tensors require a gradient"):
            sum(distributed.all_reduce(pair, group=group)).backward()
        with pytest.raises(ValueError, match="op is"):
            distributed.all_reduce(torch.ones(1), op=dist.ReduceOp.SUM, group=group)
