"""Arguments with one piece for each device, which programs for torch's DataParallel pass.

torch cuts every tensor, so such a program shares a table by repeating it once for each device.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from pydevsync._batches import cut_rules
from pydevsync._batches.cut_rules import Arguments
from pydevsync._batches.shapes import length_of

# transformers' Trainer passes this with one row for each device.
_TRAINERS_COUNT = "kwargs['num_items_in_batch']"


def _pieces(value: object, *, devices: int, dim: int) -> Sequence[Tensor]:
    """Return a tensor's equal pieces, or none if it does not divide among the devices."""
    length = length_of(value, dim)
    if isinstance(value, Tensor) and value.layout == torch.strided and length:
        return () if length % devices else value.chunk(devices, dim)
    return ()


def pieces_of(
    arguments: Arguments, paths: Collection[str], *, devices: int, dim: int
) -> dict[str, Sequence[Tensor]]:
    """Return each device's piece of the arguments at these paths, and of Trainer's count."""
    found = {path: _pieces(arguments.get(path), devices=devices, dim=dim) for path in paths}
    if length_of(arguments.get(_TRAINERS_COUNT), 0) == devices:
        found[_TRAINERS_COUNT] = _pieces(arguments[_TRAINERS_COUNT], devices=devices, dim=0)
    return {path: pieces for path, pieces in found.items() if pieces}


def is_constant(tensor: Tensor) -> bool:
    return bool((tensor == tensor.flatten()[0]).all())


def repeated_paths(
    arguments: Arguments, paths: Collection[str], *, devices: int, dim: int
) -> set[str]:
    """Return those of the paths whose tensor lacks the batch's length, and repeats for each device.

    A long run of one value, such as a mask of ones, repeats for no such reason.
    """
    batch, _ = cut_rules.default_batch(arguments, dim)
    repeated = set()
    for path in paths:
        value = arguments[path]
        pieces = _pieces(value, devices=devices, dim=dim)
        if not pieces or not value.numel() or value.shape[dim] == batch or path == _TRAINERS_COUNT:
            continue
        are_equal = all(torch.equal(piece, pieces[0]) for piece in pieces)
        if are_equal and (value.shape[dim] == devices or not is_constant(value)):
            repeated.add(path)
    return repeated
