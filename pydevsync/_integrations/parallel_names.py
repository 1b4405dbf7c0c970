"""Puts our DataParallel, replicate and parallel_apply behind torch's names."""

from pydevsync._parallel.replicas import replicate
from pydevsync._parallel.torchs_name import DataParallel
from pydevsync._parallel.workers import parallel_apply
from pydevsync._patches import Patch, replaced

_CLASS_REASON = "Ours cuts any batch, and its replicas see their parameters."
_FUNCTION_REASON = "Code that builds its own wrapper gets our replicas and workers."
PATCHES = tuple(
    Patch(
        owner=owner,
        name=name,
        reason=reason,
        feature=f"our {name} under torch's name",
        value=value,
        method=replaced,
    )
    for owner, name, value, reason in [
        ("torch.nn", "DataParallel", DataParallel, _CLASS_REASON),
        ("torch.nn.parallel", "DataParallel", DataParallel, _CLASS_REASON),
        ("torch.nn.parallel.data_parallel", "DataParallel", DataParallel, _CLASS_REASON),
        ("torch.nn.parallel", "replicate", replicate, _FUNCTION_REASON),
        ("torch.nn.parallel.replicate", "replicate", replicate, _FUNCTION_REASON),
        ("torch.nn.parallel", "parallel_apply", parallel_apply, _FUNCTION_REASON),
        ("torch.nn.parallel.parallel_apply", "parallel_apply", parallel_apply, _FUNCTION_REASON),
    ]
)
