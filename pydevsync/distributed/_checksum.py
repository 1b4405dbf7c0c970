"""Takes a checksum of a tensor where its values are. The result is the same on any device."""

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
    """Return a factor for each position. They are odd, so that no product loses a bit."""
    return _mix(torch.arange(1, count + 1, device=device)) | 1


def _bits_of(values: Tensor) -> Tensor:
    """Return an int64 for each value."""
    if not values.is_floating_point():
        return values.long()
    # Adding zero turns -0.0 into 0.0.
    bits = (values + 0).view(_INTEGERS_BY_SIZE[values.itemsize]).long()
    if values.dtype == torch.float64:
        # A round float64 has no low bits, and a product would push its high ones out.
        return bits ^ (bits >> 32)
    return bits


def checksum(tensor: Tensor) -> Tensor:
    """Return one int64 that depends on every value and its position, but not on the strides.

    It is made of integer sums, so neither the device nor the number of threads changes it.
    """
    values = tensor.detach()
    if values.numel() == 1:
        return _bits_of(values.reshape(()))
    if values.numel() <= _FLAT_ELEMENTS:
        return (_bits_of(values.flatten()) * _weights(values.numel(), values.device)).sum()
    # A large tensor is taken a few rows at a time, which bounds the memory for its int64 form.
    values = torch.atleast_2d(values)
    column_weights = _weights(values.shape[-1], values.device)
    row_sums = values.new_empty(values.shape[:-1], dtype=torch.int64)
    for rows in row_slices(values):
        row_sums[rows] = (_bits_of(values[rows]) * column_weights).sum(-1)
    return (_mix(row_sums.flatten()) * _weights(row_sums.numel(), values.device)).sum()
