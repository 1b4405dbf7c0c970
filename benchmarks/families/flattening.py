"""What a torch user writes to treat many small tensors as one. Several families have this peer."""

from collections.abc import Sequence

import torch
from torch import Tensor


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Return one new vector that holds the elements of all the tensors."""
    return torch.cat([tensor.flatten() for tensor in tensors])


def unflatten(buffer: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Return views of ``buffer`` with the shapes of the tensors that were flattened into it."""
    pieces = buffer.split([tensor.numel() for tensor in like])
    return [piece.view_as(tensor) for piece, tensor in zip(pieces, like, strict=True)]
