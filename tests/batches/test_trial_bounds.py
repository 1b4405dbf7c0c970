"""A trial checks on the host what a GPU's kernel would assert."""

import pytest
import torch
import torch.nn.functional as F

from pydevsync._batches import trial_mode
from pydevsync._torch_private import dispatching_to


@pytest.mark.parametrize(
    "operation",
    [
        lambda table, index: table[index],
        lambda table, index: table.T[:, -index - 1],
        lambda table, index: table.index_put_((index,), torch.ones(())),
        lambda table, index: table.index_select(0, index),
        lambda table, index: table[:, 0].gather(0, index),
        lambda table, index: table[:, 0].scatter_add(0, index, torch.ones(2)),
        lambda table, index: table[:, 0].take(index),
        lambda table, index: F.embedding(index, table),
        lambda table, index: F.embedding_bag(index[None], table),
        lambda table, index: F.cross_entropy(table.T[:2], index),
    ],
)
def test_a_trial_refuses_an_index_before_a_gpu_would_assert(operation):
    with dispatching_to(trial_mode.TrialDispatcher(upcast=True, statistics={}).dispatch):
        operation(torch.ones(3, 4), torch.tensor([0, 2]))
        with pytest.raises(IndexError, match=r"out of bounds for a size of 3, in \w+"):
            operation(torch.ones(3, 4), torch.tensor([0, 3]))
