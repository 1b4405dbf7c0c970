"""Lets torch's own DataParallel gather lazy logits without reading them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pydevsync._loss.lazy.tensor import LazyTensor
from pydevsync._patches import Patch, applied, lasting_stack

_applied = lasting_stack()


def _gather(apply: Callable[..., Any], device: Any, dim: int, *pieces: Tensor) -> Any:
    if not pieces or not all(isinstance(piece, LazyTensor) for piece in pieces):
        return apply(device, dim, *pieces)
    first: Any = pieces[0]
    if isinstance(device, int):
        device = "cpu" if device < 0 else torch.device(first.device.type, device)
    return first.join(pieces, dim, torch.empty(0, device=device).device)


PATCHES = (
    Patch(
        owner="torch.nn.parallel._functions:Gather",
        name="apply",
        reason="Its copies would build the logits. Other tensors go on to torch's.",
        feature="lazy logits under torch's DataParallel",
        value=_gather,
    ),
)


@functools.cache
def patch_gather() -> None:
    """Apply the patch for the rest of the process."""
    _applied.enter_context(applied(PATCHES))
