"""A loss, collectives and tensor migration that are correct and fast on any mix of devices."""

from pydevsync import comm
from pydevsync._collectives.functions import (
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
from pydevsync._errors import BackendUnavailable, DeviceMismatch
from pydevsync._integrations.transformers import patch_transformers, unpatch_transformers
from pydevsync._loss.cross_entropy import CrossEntropyLoss, cross_entropy
from pydevsync._loss.linear import linear_cross_entropy
from pydevsync._loss.sharded import sharded_cross_entropy
from pydevsync._migration import migrate
from pydevsync._tree.kinds import register_tree_type

__all__ = [
    "BackendUnavailable",
    "CrossEntropyLoss",
    "DeviceMismatch",
    "all_gather",
    "all_reduce",
    "all_reduce_",
    "all_to_all",
    "broadcast",
    "comm",
    "cross_entropy",
    "gather",
    "linear_cross_entropy",
    "migrate",
    "patch_transformers",
    "reduce",
    "reduce_scatter",
    "register_tree_type",
    "scatter",
    "sharded_cross_entropy",
    "unpatch_transformers",
]
