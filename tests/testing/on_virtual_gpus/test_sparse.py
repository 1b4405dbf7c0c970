"""Sparse COO tensors on virtual GPUs give the CPU's numbers."""

import copy

import pytest
import torch
from torch import nn

from pydevsync.testing import traffic

pytestmark = pytest.mark.virtual_gpus

OPERATIONS = {
    "sum of two": lambda sparse, dense: sparse + sparse.t(),
    "added to dense": lambda sparse, dense: dense.clone().add_(sparse, alpha=2),
    "grown in place": lambda sparse, dense: sparse.clone().add_(dense.to_sparse()),
    "scaled in place": lambda sparse, dense: sparse.clone().mul_(3),
    "product": lambda sparse, dense: torch.sparse.mm(sparse, dense),
    "mask": lambda sparse, dense: dense.sparse_mask(sparse.coalesce()),
    "rows": lambda sparse, dense: torch.sparse.sum(sparse, dim=1),
    "emptied": lambda sparse, dense: sparse.clone().zero_(),
}


def sparse_matrix(device):
    indices = [[0, 2, 0], [1, 0, 1]]
    return torch.sparse_coo_tensor(
        indices, [1.0, 2.0, 4.0], (3, 3), device=device, check_invariants=True
    )


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation(name):
    dense = torch.randn(3, 3)
    expected = OPERATIONS[name](sparse_matrix("cpu").double(), dense.double())
    actual = OPERATIONS[name](sparse_matrix("cuda:1"), dense.cuda(1))
    assert actual.device == torch.device("cuda:1")
    assert actual.layout == expected.layout
    torch.testing.assert_close(actual.cpu().to_dense(), expected.to_dense().float())


def test_computing_is_not_counted_as_a_copy():
    sparse = sparse_matrix("cuda:1")
    with traffic() as moved:
        sparse.add_(sparse * 2).coalesce().to_dense()
    assert moved.copies == 0


def test_a_write_in_place_reaches_the_values():
    indices = torch.tensor([[0, 1]], device="cuda")
    ones = torch.ones(2, device="cuda")
    sparse = torch.sparse_coo_tensor(indices, ones, (4,), is_coalesced=True, check_invariants=True)
    values = sparse.values()
    sparse.neg_()
    assert values.tolist() == [-1, -1]
    torch.neg(torch.tensor([0.0, 0, 5, 6], device="cuda").to_sparse(), out=sparse)
    assert sparse.to_dense().tolist() == [0, 0, -5, -6]


def test_operands_on_two_devices_are_refused():
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        sparse_matrix("cuda:0") + sparse_matrix("cuda:1")


def test_a_sparse_embedding_trains_under_data_parallel():
    model = nn.Embedding(10, 4, sparse=True)
    on_gpus = nn.DataParallel(copy.deepcopy(model).cuda())
    tokens = torch.tensor([1, 4, 1, 7, 9, 4])
    for each in (model.double(), on_gpus):
        optimizer = torch.optim.SparseAdam(each.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            each(tokens).sin().sum().backward()
            optimizer.step()
    assert on_gpus.module.weight.grad.is_sparse
    torch.testing.assert_close(on_gpus.module.weight.cpu(), model.weight.float())
