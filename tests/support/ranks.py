"""What the workers of test_distributed.py and test_launch.py run."""

import contextlib
import datetime
import itertools
import pickle
import random
import re
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import pydevsync
from pydevsync import distributed
from pydevsync.distributed import _all_reduce, _transfer
from pydevsync.distributed._group import Group
from support import warm_ranks
from support.collectives import EXACT, NAMES, REDUCING, meaning
from support.numerics import (
    STRIDES,
    assert_near,
    assert_same,
    backward_both,
    exact,
    exact_loss,
    leaf,
    random_options,
    strided,
)


def _keywords(name, dim, other_dim, op, special):
    return {
        "broadcast": {"src": special},
        "scatter": {"src": special, "dim": dim},
        "gather": {"dst": special, "dim": dim},
        "all_gather": {"dim": dim},
        "all_to_all": {"cat_dim": dim, "split_dim": other_dim},
        "reduce": {"dst": special, "op": op},
        "all_reduce": {"op": op},
        "reduce_scatter": {"dim": dim, "op": op},
    }[name]


def check_collective(name, seed, group, device="cpu"):
    """Every rank draws all ranks' inputs, and so knows the one-process result."""
    rng, members = random.Random(f"{name} {seed}"), dist.get_process_group_ranks(group)
    torch.manual_seed(seed)
    me, special = dist.get_rank(group), rng.randrange(len(members))
    how = {
        "dim": rng.randrange(-2, 2),
        "other_dim": rng.randrange(-2, 2),
        "op": list(EXACT)[seed % 5],
    }
    dtypes = [torch.float32, torch.float32, torch.bfloat16, torch.float64] + [torch.int16] * (
        how["op"] != "mean"
    )
    if seed >= 10:  # a lone tensor has ways of its own
        dtypes = dtypes[seed % 3 :][:1]
    columns = []
    for dtype in dtypes:
        shape = rng.choices([0, 1, 2, 5, 19, 19], k=2)
        columns.append([])
        for _ in members:
            if ("gather" in name or name == "all_to_all") and seed < 10:
                shape[how["dim"]] = rng.randrange(4)
            values = strided((torch.rand(shape) + 0.6).to(device, dtype), rng.choice(STRIDES))
            columns[-1].append(
                values.requires_grad_(dtype.is_floating_point and seed not in (8, 9))
            )
    sends = name in ("broadcast", "scatter")
    tree = {"tensors": [column[me] for column in columns], "tag": "same"}
    before = [tensor.detach().clone() for tensor in tree["tensors"]]
    given = None if sends and me != special and seed % 2 else tree
    result = getattr(distributed, name)(
        given, group=group, **_keywords(name, **how, special=members[special])
    )
    assert result["tag"] == "same"
    assert_same(tree["tensors"], before)

    total, exact_total, pairs = 0, 0, []
    for terms, output in zip(columns, result["tensors"], strict=True):
        references = [exact(term) for term in terms]
        expected = meaning(name, [references[special]] * len(terms) if sends else references, **how)
        if name in ("gather", "reduce"):
            expected = [expected[0] if rank == special else None for rank in range(len(members))]
        upstream = [None if e is None else torch.rand(e.shape).to(torch.bfloat16) for e in expected]
        assert output.device.type == torch.device(device).type
        if expected[me] is None:
            assert not output.numel()
        elif output.is_floating_point():
            assert_near(output, expected[me])
        else:
            assert_same(output, expected[me].detach().to(output.dtype))
        if terms[0].requires_grad:
            total = total + (output.cpu() * (1 if expected[me] is None else upstream[me])).sum()
            exact_total = exact_total + sum(
                (e * g).sum() for e, g in zip(expected, upstream, strict=True) if e is not None
            )
            pairs.append((terms[me], references[me]))
    if pairs:
        total.backward(), exact_total.backward()
    for term, reference in pairs if not sends or me == special else ():
        assert_near(term.grad, reference.grad, slack=3)


def check_loss(seed, group, device="cpu"):
    rng, size, me = random.Random(seed), dist.get_world_size(group), dist.get_rank(group)
    torch.manual_seed(seed)
    dim, class_dim, shape = seed % 3, rng.choice([1, 2]), [3, 5]
    shape.insert(class_dim, 41)
    target, options = random_options(rng, shape, class_dim)
    ends = [0, *sorted(rng.choices(range(shape[dim] + 1), k=size - 1)), shape[dim]]
    whole, own = leaf(*shape), (dim, ends[me], ends[me + 1] - ends[me])
    reference, given = exact(whole), target.narrow(*own) if dim == 0 and seed % 2 else target
    for is_warm in (False, True):
        shard = whole.detach().narrow(*own).to(device, copy=True).requires_grad_()
        with (
            mock.patch.object(
                Group, "all_gather", autospec=True, side_effect=Group.all_gather
            ) as gathers,
            warm_ranks.counting() as counts,
        ):
            loss = distributed.sharded_cross_entropy(
                shard,
                given.to(device),
                dim=dim,
                class_dim=class_dim,
                inplace=seed > 9,
                group=group,
                **options,
            )
            reference.grad, expected = (
                None,
                exact_loss(reference, target, class_dim=class_dim, **options),
            )
            backward_both(loss, expected)
        assert gathers.call_count == 1
        if is_warm:
            assert counts == {"pickles": 0, "rounds": 1}
        assert_near(loss, expected)
        assert_near(
            shard.grad, reference.grad.narrow(*own), floor=reference.grad.abs().max().item()
        )
    assert (
        len(distributed.all_gather(loss.detach().view(1, -1), group=group).cpu().unique(dim=0)) == 1
    )


@contextlib.contextmanager
def small_buckets():
    with (
        mock.patch.object(_all_reduce, "_BUCKET_BYTES", 1000),
        mock.patch.object(_transfer, "_ONE_STEP_BYTES", 200),
    ):
        yield


def check_collectives(group, device, seeds):
    for name, seed in itertools.product(NAMES, seeds):
        check_collective(name, seed, group, device)
        check_collective(name, seed + 10, group, device)


def check_products():
    """Their gradient takes all the terms, as they were, and can be differentiated again."""
    me, size = dist.get_rank(), dist.get_world_size()
    terms = torch.arange(2.0 * size, dtype=torch.float64).view(size, 2).requires_grad_()
    own = terms[me].detach().requires_grad_()

    def penalty(loss, tensor):
        (gradient,) = torch.autograd.grad(loss, tensor, create_graph=True)
        return gradient.square().sum()

    term = own.clone()
    product = distributed.all_reduce(term, op="prod")
    term.zero_()
    penalty(product.square().sum(), own).backward()
    penalty(size * terms.prod(0).square().sum(), terms).backward()
    assert_near(own.grad, terms.grad[me])


def check_outputs_are_no_views():
    """Autograd refuses a write to a view that a function has returned."""
    size = dist.get_world_size()
    for name, length in itertools.product(NAMES, (size, 300)):
        for dtype in (torch.float32, torch.bfloat16):
            getattr(distributed, name)(leaf(length, dtype=dtype)).mul_(2).sum().backward()


def values_and_gradients():
    me, size = dist.get_rank(), dist.get_world_size()
    groups = [dist.group.WORLD] + ([dist.new_group([1, 2])] if size == 3 else [])
    for group in groups[: 1 if me == 0 else 2]:
        with small_buckets():
            check_collectives(group, "cpu", seeds=(0, 1, 2, 3, 9))
            for name, seed in itertools.product(REDUCING, range(4, 9)):
                check_collective(name, seed, group)
        for seed in range(18):
            check_loss(seed, group)
        warm_ranks.warm_calls_send_one_header(group)
        warm_ranks.unchecked_calls(group)
    with small_buckets():
        check_outputs_are_no_views()
    check_products()
    warm_ranks.keys_in_any_order()
    with warm_ranks.unchecked():
        warm_ranks.keys_in_any_order()
    warm_ranks.python_values_are_never_stale()
    warm_ranks.forgetting_keeps_the_ranks_in_step()

    x = torch.ones(3, requires_grad=True)
    (first,) = torch.autograd.grad(distributed.all_gather(x).pow(3).sum(), x, create_graph=True)
    first.sum().backward()
    assert (first.tolist(), x.grad.tolist()) == ([3 * size] * 3, [6 * size] * 3)
    used, unused = leaf(2), leaf(2)
    distributed.all_reduce([used, unused])[0].sum().backward()
    assert (used.grad.tolist(), unused.grad) == ([size] * 2, None)
    padded = distributed.sharded_cross_entropy(
        torch.zeros(2, 4, me + 1), torch.zeros(2, me + 1).long(), dim=0
    )
    assert_near(padded, torch.tensor(4.0).log())
    frozen = torch.ones(2, requires_grad=me == 0)
    distributed.all_reduce(frozen).sum().backward()
    assert me or frozen.grad.tolist() == [size] * 2
    tree = [torch.tensor([me == 0]), torch.full((2,), 1j).conj(), torch.ones(2, 2).t()]
    distributed.all_reduce_(tree)
    assert [t.flatten()[0].item() for t in tree] == [True, -1j * size, size]
    assert distributed.broadcast({"step": me, "x": torch.tensor(me)}, src=size - 1) == {
        "step": size - 1,
        "x": size - 1,
    }
    assert len(distributed.scatter(torch.ones(size + 1), sizes=[1] * (size - 1) + [2])) == 1 + (
        me == size - 1
    )
    return "checked"


def disagreements():
    me, x = dist.get_rank(), torch.ones(2, 3)
    labels, loss = torch.tensor([0, 5]), distributed.sharded_cross_entropy

    class Unpicklable(dict):
        pass

    def with_tangent():
        with forward_ad.dual_level():
            distributed.all_reduce(forward_ad.make_dual(x, x) if me else x)

    def with_batched_gradients():
        term = leaf(2)
        gradients = torch.eye(2) if me else torch.ones(2)
        torch.autograd.grad(distributed.all_reduce(term), term, gradients, is_grads_batched=me == 1)

    for _ in range(3):  # each disagreement comes after calls that agreed
        distributed.all_gather([x, 0])
        distributed.all_reduce({"w": x})
        distributed.broadcast(x)
        loss(x, labels, dim=1)
    for bad, error, words in [
        (
            lambda: distributed.all_reduce({"w": x, "a": x[me:]} if me else {"a": x, "w": x}),
            ValueError,
            "shape of tree['a']",
        ),
        (with_tangent, TypeError, "forward-mode AD"),
        (lambda: torch.func.vmap(distributed.all_reduce)(x), TypeError, "torch.func"),
        (with_batched_gradients, TypeError, "no batch of gradients"),
        (lambda: distributed.all_reduce([x, 0] if me else [0, x]), ValueError, "tree[0]"),
        (lambda: distributed.scatter(x, sizes=[me, 2 - me]), ValueError, "disagree on sizes"),
        (lambda: distributed.scatter(None if me else x, dim=[] if me else 0), TypeError, "[]"),
        (lambda: distributed.all_reduce(x.to_sparse() if me else x), TypeError, "sparse"),
        (lambda: distributed.all_reduce_(leaf(2, 3) if me else x), ValueError, "a gradient"),
        (
            lambda: distributed.broadcast(None if me else Unpicklable(x=x)),
            (RuntimeError, AttributeError, pickle.PicklingError),
            "pickle",
        ),
        (
            lambda: (distributed.all_gather if me else distributed.all_reduce)(x),
            ValueError,
            "the operation",
        ),
        (lambda: distributed.all_reduce(x, op="max" if me else "sum"), ValueError, "the operation"),
        (lambda: distributed.broadcast(x, src=me), ValueError, "the operation"),
        (lambda: distributed.all_reduce({"ab"[me]: x}), ValueError, "the structure"),
        (lambda: distributed.all_reduce([x] * (500 + me)), ValueError, "the structure"),
        (
            lambda: distributed.all_reduce({"w": x.t() if me else x}),
            ValueError,
            "shape of tree['w']",
        ),
        (lambda: distributed.all_gather(x.int() if me else x), ValueError, "rank 1 has int32"),
        (lambda: distributed.all_gather([x, me]), ValueError, "tree[1], which is no tensor"),
        (lambda: distributed.broadcast(x[me:]), ValueError, "dtype or shape"),
        (lambda: distributed.all_gather(x[0] if me else x, dim=1), ValueError, "no such dimension"),
        (lambda: distributed.scatter(x, sizes=[1, 2]), ValueError, "add up to 3"),
        (lambda: distributed.gather(x, dst=5), ValueError, "dst is 5"),
        (lambda: distributed.all_reduce(x.to("meta") if me else x), RuntimeError, "meta device"),
        (lambda: loss(x, labels - me * labels, dim=1), ValueError, "the labels"),
        (lambda: loss(x[:1], torch.tensor([0, me]), dim=0), ValueError, "the labels"),
        (lambda: loss(x[me:], labels[me:], dim=1), ValueError, "the shard's shape"),
        (lambda: loss(x, labels + 1, dim=1), IndexError, "target[1] is 6"),
        (lambda: loss(x, labels * me, dim=0), IndexError, "(on rank 1)"),
        (
            lambda: loss(x, labels, dim=1) if me else distributed.all_reduce(x),
            ValueError,
            "the operation",
        ),
    ]:
        with pytest.raises(error, match=re.escape(words)):
            bad()
        assert distributed.all_reduce(x).sum() == 12

    outputs = [distributed.all_reduce(leaf(2)) for _ in range(2)]
    with pytest.raises(ValueError, match="backward pass"):
        outputs[me].sum().backward()
    warm_ranks.unchecked_disagreements()
    hasty = dist.new_group(timeout=datetime.timedelta(seconds=1))
    if me == 0:
        with pytest.raises(RuntimeError, match=r"distributed\.all_gather did not complete"):
            distributed.all_gather(x, group=hasty)
    dist.barrier()
    return "checked"


def beside_ddp():
    """The recipe of the documentation, for a batch in uneven shards."""
    torch.manual_seed(0)
    model, x, labels = torch.nn.Linear(4, 5), torch.randn(7, 4), torch.randint(5, (7,))
    expected = torch.autograd.grad(
        torch.nn.functional.cross_entropy(model(x), labels), model.weight
    )
    own = slice(0, 2) if dist.get_rank() else slice(2, 7)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    (distributed.sharded_cross_entropy(wrapped(x[own]), labels[own], dim=0) * 2).backward()
    torch.testing.assert_close(model.weight.grad, expected[0])
    return "checked"


def two_ranks():
    return disagreements(), beside_ddp()


def describe_worker(length):
    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    return dist.get_rank(), distributed.all_reduce(torch.ones(length)), listening


if __name__ == "__main__":
    print(
        [(rank, total.tolist()) for rank, total, _ in pydevsync.launch(describe_worker, args=(1,))]
    )
