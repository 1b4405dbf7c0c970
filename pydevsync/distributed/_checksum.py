"""A checksum of a tensor's values that is taken where they are, and is the same on any device."""

import math

import torch
from torch import Tensor

from pydevsync._backends.slices import row_slices

# Odd constants with well-spread bits, from the generator SplitMix64, as signed 64-bit numbers.
_MULTIPLIERS = (-7046029254386353131, -4658895280553007687, -7723592293110705685)
_INTEGERS_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Up to this size a tensor is taken as one row, which needs half as many operations.
_FLAT_ELEMENTS = 1 << 16


def _mix(values: Tensor) -> Tensor:
    """Scatter int64 values over their whole range. Products wrap around."""
    for multiplier in _MULTIPLIERS:
        values = values * multiplier
        values = values ^ (values >> 31)
    return values


def _weights(count: int, device: torch.device) -> Tensor:
    return _mix(torch.arange(1, count + 1, device=device)) | 1


def _bits_of(values: Tensor) -> Tensor:
    if not values.is_floating_point():
        return values.long()
    # Adding zero turns -0.0 into 0.0.
    bits = (values + 0).view(_INTEGERS_BY_SIZE[values.itemsize]).long()
    # A round float64 has no low bits, and a product would push its high ones out.
    return bits ^ (bits >> 32) if values.itemsize == 8 else bits


def checksum(tensor: Tensor) -> Tensor:
    """Return one int64 that depends on every value and its position, but not on the strides.

    It is made of integer sums, so neither the device nor the number of threads changes it.
    """
    if tensor.numel() == 1:
        return _bits_of(tensor.detach().reshape(()))
    if tensor.numel() <= _FLAT_ELEMENTS:
        return (_bits_of(tensor.detach().flatten()) * _weights(tensor.numel(), tensor.device)).sum()
    values = torch.atleast_2d(tensor.detach())
    row_shape = values.shape[:-1]
    column_weights = _weights(values.shape[-1], values.device)
    of_rows = values.new_empty(row_shape, dtype=torch.int64)
    for index in row_slices(values):
        of_rows[index] = (_bits_of(values[index]) * column_weights).sum(-1)
    return (_mix(of_rows.flatten()) * _weights(math.prod(row_shape), values.device)).sum()
