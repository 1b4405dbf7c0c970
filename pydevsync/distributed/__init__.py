"""The collectives and the sharded loss for one tree a rank, on ``torch.distributed``."""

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
