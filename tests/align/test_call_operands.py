"""What alignment works out about one call. None of this needs a second device."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydevsync import DeviceMismatch, auto_align
from pydevsync._align.arguments import get_argument, replace_argument
from pydevsync._align.calls import Call, is_mixed, size_in_bytes
from pydevsync._align.mode import current_policy, is_aligning, suspended
from pydevsync._align.moves import MoveLog

X, Y, MEAN, VAR = (torch.ones(2) for _ in range(4))
INDICES = torch.tensor([0, 1])


def call(func, *args, **kwargs):
    return Call(func, args, kwargs)


def ids(tensors):
    """Return what tells tensors apart, since == would compare their values."""
    return list(map(id, tensors))


WRITES = {
    "out of place": (call(torch.add, X, Y), []),
    "in place": (call(Tensor.add_, X, Y), [X]),
    "in-place operator": (call(Tensor.__iadd__, X, Y), [X]),
    "reflected operator": (call(Tensor.__radd__, X, Y), []),
    "assignment": (call(Tensor.__setitem__, X, INDICES, Y), [X]),
    "inplace=True": (call(F.relu, X, inplace=True), [X]),
    "all by keyword": (call(nn.init.uniform_, tensor=X), [X]),
    "two outs": (call(torch.sort, X, out=(Y, INDICES)), [Y, INDICES]),
    "a schema's": (call(torch.ops.aten.add.out, X, X, out=Y), [Y]),
    "training": (call(F.batch_norm, X, MEAN, VAR, training=True), [MEAN, VAR]),
    "evaluation": (call(F.batch_norm, X, MEAN, VAR, training=False), []),
    "native": (call(torch.native_batch_norm, X, Y, None, MEAN, VAR), [MEAN, VAR]),
    "embedding": (call(F.embedding, INDICES, X, max_norm=None), []),
    "max_norm": (call(F.embedding, INDICES, X, max_norm=1.0), [X]),
}


@pytest.mark.parametrize(("torch_call", "expected"), WRITES.values(), ids=WRITES)
def test_the_operands_that_are_written(torch_call, expected):
    assert ids(torch_call.written_tensors()) == ids(expected)


@pytest.mark.parametrize(
    "func",
    [
        Tensor.to,
        Tensor.copy_,
        torch._foreach_copy_,
        torch.as_tensor,
        Tensor.view_as,
        Tensor.resize_as_,
        Tensor.new_zeros,
        Tensor.set_,
        torch.result_type,
        torch.atleast_2d,
        torch.autograd.grad,
        torch.ops.aten._pack_padded_sequence.default,
    ],
    ids=lambda func: func.__name__,
)
def test_functions_that_are_never_aligned(func):
    assert call(func).is_never_aligned


@pytest.mark.parametrize("func", [torch.topk, torch.copysign, torch.tensordot, torch.gradient])
def test_a_name_that_only_begins_like_one_of_them_is_aligned(func):
    assert not call(func).is_never_aligned


def test_a_layers_weight_is_found_in_either_order_of_arguments():
    assert call(F.embedding, INDICES, X).layer_weight() is X
    assert call(torch.embedding, X, INDICES).layer_weight() is X


def test_addmm_is_a_layer_only_with_a_parameter():
    weight = nn.Parameter(torch.ones(2))
    assert call(torch.addmm, X, Y, weight).layer_weight() is weight
    assert call(torch.addmm, X, Y, weight.detach()).layer_weight() is None


def test_an_operand_that_belongs_on_the_cpu_is_not_replaced():
    split = call(torch.tensor_split, X, INDICES)
    assert ids(split.tensors()) == ids([X])
    pieces = split.run_with(lambda tensor: tensor * 2)
    assert [piece.tolist() for piece in pieces] == [[], [2], [2]]


def test_a_list_operation_is_split_with_its_scalars():
    scale = torch.tensor(3.0)
    first, second = call(torch._foreach_addcmul, [X, Y], scale, [2.0, 5.0]).split_by_element()
    assert ids(first.tensors()) == ids([X, scale])
    assert ids(second.tensors()) == ids([Y, scale])
    assert [first.args[-1], second.args[-1]] == [[2.0], [5.0]]
    assert call(torch.cat, [X, Y]).split_by_element() is None


def test_devices_are_compared_inside_lists():
    meta = torch.ones(2, device="meta")
    assert not is_mixed([X, [Y], "text"])
    assert is_mixed([X, (1, meta)])
    assert is_mixed([meta], device=torch.device("cpu"))


def test_a_sparse_tensor_counts_with_what_it_stores():
    index_bytes = 2 * 100 * 8
    value_bytes = 100 * 4
    assert size_in_bytes(torch.eye(100).to_sparse()) == index_bytes + value_bytes


def test_an_argument_by_position_or_by_keyword():
    assert get_argument((1, 2), {}, 1, "device") == 2
    assert get_argument((1,), {"other": 3}, 1, "device", "other") == 3
    assert get_argument((1,), {}, 1, "device") is None
    assert replace_argument((1, 2, 3), {}, 1, "device", 9) == ((1, 9, 3), {})
    assert replace_argument((1,), {"device": 2}, 1, "device", 9) == ((1,), {"device": 9})


def test_the_log_sums_by_line_and_lists_most_bytes_first():
    log = MoveLog()
    for operator, nbytes in [("add", 4), ("mul", 9), ("add", 4)]:
        log.add(operator, torch.device("cpu"), torch.device("meta"), nbytes)
    rows = [(move.file, move.operator, move.count, move.bytes) for move in log.moves()]
    assert rows == [(__file__, "mul", 1, 9), (__file__, "add", 2, 8)]


def test_a_write_from_a_meta_tensor_is_refused_with_its_line():
    target = torch.zeros(2)
    with auto_align(), pytest.raises(DeviceMismatch, match=r"add_ at .*test_call_operands.py:\d+"):
        target.add_(torch.ones(2, device="meta"))


def test_the_innermost_block_decides_and_the_outer_one_returns():
    with auto_align(max_bytes=1):
        with auto_align(max_bytes=2):
            assert current_policy().max_bytes == 2
        with suspended():
            assert not is_aligning()
        assert current_policy().max_bytes == 1
    assert current_policy() is None


@pytest.mark.parametrize("max_bytes", [-1, True, "1GiB", None, float("nan")])
def test_a_limit_that_is_no_size_is_refused(max_bytes):
    with pytest.raises(ValueError, match="auto_align: max_bytes is"):
        auto_align(max_bytes=max_bytes)
