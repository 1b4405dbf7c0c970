"""Puts our DataParallel, replicate and parallel_apply behind torch's names."""

from pydevsync._parallel.replicas import replicate
from pydevsync._parallel.torchs_name import DataParallel
from pydevsync._parallel.workers import parallel_apply
from pydevsync._patches import Patch, replaced


def _replace_in(modules: list[str], name: str, value: object, reason: str) -> list[Patch]:
    """Return the patches that give a name our value in each of torch's modules that has it."""
    feature = f"our {name} under torch's name"
    return [
        Patch(owner=module, name=name, reason=reason, feature=feature, value=value, method=replaced)
        for module in modules
    ]


_FUNCTION_REASON = "Code that builds its own wrapper gets our replicas and workers."
PATCHES = (
    *_replace_in(
        ["torch.nn", "torch.nn.parallel", "torch.nn.parallel.data_parallel"],
        name="DataParallel",
        value=DataParallel,
        reason="Ours cuts any batch, and its replicas see their parameters.",
    ),
    *_replace_in(
        ["torch.nn.parallel", "torch.nn.parallel.replicate"],
        name="replicate",
        value=replicate,
        reason=_FUNCTION_REASON,
    ),
    *_replace_in(
        ["torch.nn.parallel", "torch.nn.parallel.parallel_apply"],
        name="parallel_apply",
        value=parallel_apply,
        reason=_FUNCTION_REASON,
    ),
)
