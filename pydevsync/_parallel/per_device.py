"""Arguments with one piece for each device, which programs for torch's DataParallel pass.

torch splits every tensor, so such a program shares a table by repeating it once for each device.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from pydevsync._batches import split_rules
from pydevsync._batches.shapes import length_of
from pydevsync._batches.split_rules import Arguments

# transformers' Trainer passes this with one row for each device.
_TRAINER_COUNT_PATH = "kwargs['num_items_in_batch']"


def _equal_pieces(value: object, *, device_count: int, dim: int) -> Sequence[Tensor]:
    """Return a tensor's equal pieces, or none if it does not divide among the devices."""
    length = length_of(value, dim)
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return ()
    if not length or length % device_count != 0:
        return ()
    return value.chunk(device_count, dim)


def pieces_of(
    arguments: Arguments, paths: Collection[str], *, device_count: int, dim: int
) -> dict[str, Sequence[Tensor]]:
    """Return each device's piece of the arguments at these paths, and of Trainer's count."""
    pieces_by_path = {
        path: _equal_pieces(arguments.get(path), device_count=device_count, dim=dim)
        for path in paths
    }
    trainer_count = arguments.get(_TRAINER_COUNT_PATH)
    if length_of(trainer_count, 0) == device_count:
        pieces = _equal_pieces(trainer_count, device_count=device_count, dim=0)
        pieces_by_path[_TRAINER_COUNT_PATH] = pieces
    return {path: pieces for path, pieces in pieces_by_path.items() if pieces}


def is_constant(tensor: Tensor) -> bool:
    """Return whether all the elements of a tensor, which must have some, are equal."""
    return bool((tensor == tensor.flatten()[0]).all())


def repeated_paths(
    arguments: Arguments, paths: Collection[str], *, device_count: int, dim: int
) -> set[str]:
    """Return the paths whose tensors lack the batch's length, and repeat once for each device."""
    batch_size, _ = split_rules.default_batch(arguments, dim)
    repeated = set()
    for path in paths:
        value = arguments[path]
        pieces = _equal_pieces(value, device_count=device_count, dim=dim)
        if not pieces or path == _TRAINER_COUNT_PATH:
            continue
        length = value.shape[dim]
        if value.numel() == 0 or length == batch_size:
            continue
        if not all(torch.equal(piece, pieces[0]) for piece in pieces):
            continue
        # A long run of one value, such as a mask of ones, repeats by chance.
        if length == device_count or not is_constant(value):
            repeated.add(path)
    return repeated
