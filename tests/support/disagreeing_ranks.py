"""Calls on which two ranks disagree, or for which one has bad input. Both must get the error.

``ours(on_first, on_second)`` chooses what this rank passes.
"""

import datetime
import os
import pickle
import re
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

from pydevsync.distributed import (
    _group,
    all_gather,
    all_reduce,
    all_reduce_,
    broadcast,
    gather,
    scatter,
    sharded_cross_entropy,
)
from support.numerics import leaf
from support.warm_ranks import unchecked

# They stay on the CPU, where a difference is an error and not a NaN.
LABELS = torch.tensor([0, 5])


def ours(on_first, on_second):
    return on_first if dist.get_rank() == 0 else on_second


def _with_tangent(x):
    with forward_ad.dual_level():
        all_reduce(ours(x, forward_ad.make_dual(x, x)))


def _with_batched_gradients(x):
    vector = leaf(2, device=x.device)
    gradients = ours(torch.ones(2), torch.eye(2)).to(x.device)
    torch.autograd.grad(all_reduce(vector), vector, gradients, is_grads_batched=ours(False, True))


def _with_unpicklable_container(x):
    class Unpicklable(dict):
        pass

    broadcast(ours(Unpicklable(x=x), None))


def _with_loss_against_collective(x):
    if dist.get_rank() == 0:
        all_reduce(x)
    else:
        sharded_cross_entropy(x, LABELS, dim=1)


def _with_backward_of_different_calls(x):
    first = all_reduce(leaf(2, device=x.device))
    second = all_reduce(leaf(2, device=x.device))
    ours(first, second).sum().backward()


class BadCall(NamedTuple):
    """A function of a tensor of shape (2, 3), the error that it raises, and part of the message."""

    run: Callable
    error: type | tuple
    words: str


BAD_CALLS = {
    "shape, with keys in another order": BadCall(
        lambda x: all_reduce(ours({"a": x, "w": x}, {"w": x, "a": x[1:]})),
        ValueError,
        "shape of tree['a']",
    ),
    "tangent": BadCall(_with_tangent, TypeError, "forward-mode AD"),
    "vmap": BadCall(lambda x: torch.func.vmap(all_reduce)(x), TypeError, "torch.func"),
    "batched gradients": BadCall(_with_batched_gradients, TypeError, "no batch of gradients"),
    "tensor or number": BadCall(lambda x: all_reduce(ours([0, x], [x, 0])), ValueError, "tree[0]"),
    "sizes": BadCall(
        lambda x: scatter(x, sizes=ours([0, 2], [1, 1])), ValueError, "disagree on sizes"
    ),
    "dim that is no integer": BadCall(
        lambda x: scatter(ours(x, None), dim=ours(0, [])), TypeError, "[]"
    ),
    "sparse": BadCall(lambda x: all_reduce(ours(x, x.cpu().to_sparse())), TypeError, "sparse"),
    "in place with a gradient": BadCall(
        lambda x: all_reduce_(ours(x, leaf(2, 3, device=x.device))), ValueError, "a gradient"
    ),
    "unpicklable container": BadCall(
        _with_unpicklable_container, (RuntimeError, AttributeError, pickle.PicklingError), "pickle"
    ),
    "collective": BadCall(lambda x: ours(all_reduce, all_gather)(x), ValueError, "the operation"),
    "op": BadCall(lambda x: all_reduce(x, op=ours("sum", "max")), ValueError, "the operation"),
    "src": BadCall(lambda x: broadcast(x, src=ours(0, 1)), ValueError, "the operation"),
    "key": BadCall(lambda x: all_reduce({ours("a", "b"): x}), ValueError, "the structure"),
    "length of a long list": BadCall(
        lambda x: all_reduce([x] * ours(500, 501)), ValueError, "the structure"
    ),
    "transposed shape": BadCall(
        lambda x: all_reduce({"w": ours(x, x.t())}), ValueError, "shape of tree['w']"
    ),
    "dtype": BadCall(lambda x: all_gather(ours(x, x.int())), ValueError, "rank 1 has int32"),
    "number": BadCall(
        lambda x: all_gather([x, ours(0, 1)]), ValueError, "tree[1], which is no tensor"
    ),
    "receiver's shape": BadCall(lambda x: broadcast(ours(x, x[1:])), ValueError, "dtype or shape"),
    "missing dimension": BadCall(
        lambda x: all_gather(ours(x, x[0]), dim=1), ValueError, "no such dimension"
    ),
    "sum of sizes": BadCall(lambda x: scatter(x, sizes=[1, 2]), ValueError, "add up to 3"),
    "dst outside the group": BadCall(lambda x: gather(x, dst=5), ValueError, "dst is 5"),
    "meta": BadCall(lambda x: all_reduce(ours(x, x.to("meta"))), RuntimeError, "meta device"),
    "labels, for shards of the classes": BadCall(
        lambda x: sharded_cross_entropy(x, LABELS * ours(1, 0), dim=1), ValueError, "the labels"
    ),
    "labels, for shards of the batch": BadCall(
        lambda x: sharded_cross_entropy(x[:1], torch.tensor([0, ours(0, 1)]), dim=0),
        ValueError,
        "the labels",
    ),
    "shard's shape": BadCall(
        lambda x: sharded_cross_entropy(ours(x, x[1:]), ours(LABELS, LABELS[1:]), dim=1),
        ValueError,
        "the shard's shape",
    ),
    "label out of range": BadCall(
        lambda x: sharded_cross_entropy(x, LABELS + 1, dim=1), IndexError, "target[1] is 6"
    ),
    "label out of range on one rank": BadCall(
        lambda x: sharded_cross_entropy(x, LABELS * ours(0, 1), dim=0), IndexError, "(on rank 1)"
    ),
    "loss or collective": BadCall(_with_loss_against_collective, ValueError, "the operation"),
    "backward pass": BadCall(_with_backward_of_different_calls, ValueError, "backward pass"),
}


def both_ranks_raise(name, device):
    """The bad call comes after calls that agreed, and leaves the group fit for another."""
    x = torch.ones(2, 3, device=device)
    for _ in range(3):
        all_gather([x, 0])
        all_reduce({"w": x})
        broadcast(x)
        sharded_cross_entropy(x, LABELS, dim=1)
    bad_call = BAD_CALLS[name]
    for _ in range(2):  # The second time, the group knows the messages.
        with pytest.raises(bad_call.error, match=re.escape(bad_call.words)):
            bad_call.run(x)
        assert all_reduce(x).sum() == 12


def a_skipped_call(device):
    dist.barrier()  # The group's timeout also holds while it connects.
    hasty = dist.new_group(timeout=datetime.timedelta(seconds=1))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"distributed\.all_gather did not complete"):
            all_gather(torch.ones(2, 3, device=device), group=hasty)
    dist.barrier()


def unchecked_calls_that_disagree(device):
    one = torch.ones(1, device=device)
    with mock.patch.dict(os.environ, PYDEVSYNC_CHECK_RANKS=ours("0", "1")):
        for _ in range(2):
            with pytest.raises(ValueError, match="disagree on PYDEVSYNC_CHECK_RANKS"):
                all_reduce(one)
    with unchecked():
        # The group's first call is checked all the same.
        with pytest.raises(ValueError, match="dtype or shape"):
            all_reduce(torch.ones(ours(1, 2), device=device))
        assert _group._states[dist.group.WORLD].channel.has_own_backend
        pair = [one.clone().requires_grad_(), one.clone().requires_grad_(ours(True, False))]
        with pytest.raises(ValueError, match="which tensors require a gradient"):
            sum(all_reduce(pair)).backward()
        with pytest.raises(ValueError, match="op is"):
            all_reduce(one, op=dist.ReduceOp.SUM)
