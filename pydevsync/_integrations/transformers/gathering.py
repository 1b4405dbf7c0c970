"""Lets torch's own DataParallel gather lazy logits without reading them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from pydevsync._loss.lazy.tensor import LazyTensor
from pydevsync._patches import Patch, applied, lasting_stack

_applied = lasting_stack()


def _gather(
    apply: Callable[..., Tensor], device: torch.device | str | int, dim: int, *pieces: Tensor
) -> Tensor:
    """Concatenate the replicas' outputs on ``device``, and keep them lazy if they all are."""
    lazy_pieces = [piece for piece in pieces if isinstance(piece, LazyTensor)]
    if not pieces or len(lazy_pieces) < len(pieces):
        return apply(device, dim, *pieces)
    first = lazy_pieces[0]
    if isinstance(device, int):
        device = "cpu" if device < 0 else torch.device(first.device.type, device)
    device_with_index = torch.empty(0, device=device).device
    return first.join(pieces, dim, device_with_index)


PATCHES = (
    Patch(
        owner="torch.nn.parallel._functions:Gather",
        name="apply",
        reason="torch's gather would build lazy logits. Other tensors go on to it unchanged.",
        feature="lazy logits under torch's DataParallel",
        value=_gather,
    ),
)


@functools.cache
def patch_gather() -> None:
    """Apply the patch for the rest of the process. Only the first call does anything."""
    _applied.enter_context(applied(PATCHES))
