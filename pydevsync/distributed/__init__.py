"""The collectives and the sharded loss for one tree a rank, on ``torch.distributed``.

Ranks that disagree about a call must get an error, and not hang. So a collective takes three
steps, which ``_functions.py`` puts in order. Start reading there.

    describe    _description.py    each rank checks its input, and describes it
    agree       _group.py          the ranks share their descriptions (_messages.py, _channel.py)
                _agreement.py      each turns them into the same plan, or the same error
    transfer    _transport.py      the plan is carried out (_transfer.py, _all_reduce.py)

``_unchecked.py`` is a fast path for when the user has turned the second step off. The loss starts
in ``_loss.py``, and its ranks meet in ``_rank_group.py``.
"""

from pydevsync.distributed._functions import (
    all_gather,
    all_reduce,
    all_reduce_,
    all_to_all,
    broadcast,
    gather,
    reduce,
    reduce_scatter,
    scatter,
)
from pydevsync.distributed._loss import sharded_cross_entropy

__all__ = [
    "all_gather",
    "all_reduce",
    "all_reduce_",
    "all_to_all",
    "broadcast",
    "gather",
    "reduce",
    "reduce_scatter",
    "scatter",
    "sharded_cross_entropy",
]
