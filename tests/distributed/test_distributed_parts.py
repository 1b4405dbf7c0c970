"""The parts of pydevsync.distributed that can be tested without other processes."""

import pytest
import torch

import pydevsync
from pydevsync.distributed import _checksum
from pydevsync.distributed._checksum import checksum
from pydevsync.distributed._transport import _leaves_to_mask, _mask_to_leaves
from support.numerics import STRIDES, strided


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="no process group"):
        pydevsync.distributed.all_reduce(torch.ones(1))


@pytest.mark.parametrize("leaves", [[], [0], [62], [63], [0, 62, 63, 64, 125, 126]])
def test_a_set_of_leaves_fits_signed_numbers(leaves):
    mask = _leaves_to_mask(leaves, 127)
    assert all(0 <= number < 2**63 for number in mask)
    assert _mask_to_leaves(mask, 127) == leaves


@pytest.mark.parametrize("flat_elements", [1000, 10], ids=["as one row", "by rows"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float32, torch.float64])
def test_a_checksum_depends_on_values_and_positions_but_not_on_strides(
    monkeypatch, flat_elements, dtype
):
    monkeypatch.setattr(_checksum, "_FLAT_ELEMENTS", flat_elements)
    values = torch.arange(24).view(4, 6).to(dtype)
    changed = values.clone()
    changed[-1, -1] += 1
    for layout in STRIDES:
        assert checksum(strided(values, layout)) == checksum(values)
    for other in (changed, values.roll(1, 0), values.roll(1, 1)):
        assert checksum(other) != checksum(values)
