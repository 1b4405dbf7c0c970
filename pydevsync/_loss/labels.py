"""Checks and shifts class labels."""

import torch
from torch import Tensor

from pydevsync._backends import CPU, backend_for
from pydevsync._backends.cpu import CpuBackend


def shift_labels(labels: Tensor, ignore_index: int) -> Tensor:
    """Each position gets the next one's label, and the last one is ignored."""
    return torch.cat([labels[..., 1:], torch.full_like(labels[..., :1], ignore_index)], -1)


def check_labels(labels: Tensor, classes: int, ignore_index: int, shift: bool, who: str) -> None:
    """Raise IndexError for the first bad one of these int64 labels, which are on the CPU."""
    used = (labels[..., 1:] if shift else labels).contiguous()
    backend = backend_for(CPU)
    if isinstance(backend, CpuBackend) and backend.first_bad_label(used, classes, ignore_index) < 0:
        return
    bad = (((used < 0) | (used >= classes)) & (used != ignore_index)).nonzero()
    if not len(bad):
        return
    position = bad[0].tolist()
    if shift:
        position[-1] += 1
    place = f"target[{', '.join(map(str, position))}]" if position else "target"
    raise IndexError(
        f"{who}: {place} is {int(labels[tuple(position)])}, which is out of bounds. With {classes} "
        f"classes a label must be from 0 to {classes - 1}, or ignore_index ({ignore_index})."
    )
