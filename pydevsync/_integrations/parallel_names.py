"""Puts our DataParallel, replicate and parallel_apply behind torch's names."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from pydevsync._parallel.replicas import replicate
from pydevsync._parallel.torchs_name import DataParallel
from pydevsync._parallel.workers import parallel_apply
from pydevsync._patches import Patch, replaced


def patches() -> Iterator[Patch]:
    yield replaced(torch.nn, "DataParallel", DataParallel)
    ours: dict[str, Any] = {
        "data_parallel": DataParallel,
        "replicate": replicate,
        "parallel_apply": parallel_apply,
    }
    for file, value in ours.items():
        for owner in (torch.nn.parallel, sys.modules[f"torch.nn.parallel.{file}"]):
            yield replaced(owner, value.__name__, value)
