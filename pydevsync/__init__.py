"""A loss, collectives and tensor migration that are correct and fast on any mix of devices."""

import sys as _sys

from pydevsync import comm, distributed
from pydevsync._align.context import auto_align
from pydevsync._batches.hints import Replicated, Split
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
from pydevsync._diagnostics.doctor import doctor
from pydevsync._errors import BackendUnavailable, DeviceMismatch, DeviceWarning
from pydevsync._integrations.installation import install, uninstall
from pydevsync._integrations.transformers import patch_transformers, unpatch_transformers
from pydevsync._launch import launch
from pydevsync._loss.cross_entropy import CrossEntropyLoss, cross_entropy
from pydevsync._loss.divergence import divergence, linear_divergence
from pydevsync._loss.linear import linear_cross_entropy
from pydevsync._loss.sharded import sharded_cross_entropy
from pydevsync._loss.token_statistics import linear_token_statistics, token_statistics
from pydevsync._migration import migrate
from pydevsync._parallel.data_parallel import DataParallel
from pydevsync._parallel.replicas import replicate
from pydevsync._parallel.workers import parallel_apply
from pydevsync._pipeline.enabling import disable_pipeline, enable_pipeline
from pydevsync._planning.plan import plan_device_map
from pydevsync._tree.kinds import register_tree_type
from pydevsync._version import __version__ as __version__

__all__ = [
    "BackendUnavailable",
    "CrossEntropyLoss",
    "DataParallel",
    "DeviceMismatch",
    "DeviceWarning",
    "Replicated",
    "Split",
    "all_gather",
    "all_reduce",
    "all_reduce_",
    "all_to_all",
    "auto_align",
    "broadcast",
    "comm",
    "cross_entropy",
    "disable_pipeline",
    "distributed",
    "divergence",
    "doctor",
    "enable_pipeline",
    "gather",
    "install",
    "launch",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_token_statistics",
    "migrate",
    "parallel_apply",
    "patch_transformers",
    "plan_device_map",
    "reduce",
    "reduce_scatter",
    "register_tree_type",
    "replicate",
    "scatter",
    "sharded_cross_entropy",
    "token_statistics",
    "uninstall",
    "unpatch_transformers",
]

# A pickle names a function or class by its module, and only the public one is kept for good.
for _module in (_sys.modules[__name__], distributed):
    for _name in _module.__all__:
        if callable(getattr(_module, _name)):
            getattr(_module, _name).__module__ = _module.__name__
