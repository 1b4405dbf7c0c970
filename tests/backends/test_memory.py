"""Which tensors are found to share memory."""

import pytest
import torch

from pydevsync._backends import memory


@pytest.fixture
def two_storages():
    """Two tensors with storages of their own, whose ranges of addresses overlap."""
    data = bytearray(64)
    return [torch.frombuffer(data, dtype=torch.uint8, offset=start, count=32) for start in (0, 16)]


def test_two_storages_at_the_same_addresses_overlap(two_storages):
    assert memory.share_storage(two_storages)
    assert memory.first_overlapping(two_storages) == 1


def test_two_lists_overlap_if_they_share_even_one_element():
    whole = torch.zeros(40)
    tensors = [whole[20:30], whole[2:12:3]]  # the second ends with element 11
    for start in range(40):
        expected = 2 <= start <= 11 or 20 <= start < 30
        others = [whole[39:], whole[start : start + 1], whole[:1]]
        assert memory.may_overlap(tensors, others) == expected, start
        assert memory.may_overlap(others, tensors) == expected, start


def test_on_mps_only_tensors_of_one_storage_overlap(two_storages, monkeypatch):
    """There the address of a storage is that of a small object, so the next one follows closely."""
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    first, second = two_storages
    assert not memory.share_storage([first, second])
    assert memory.first_overlapping([first, second]) == -1
    assert memory.share_storage([first, second, first[24:]])
    assert memory.first_overlapping([first, second, first[24:]]) == 2
    assert memory.first_overlapping([first[:24], second, first[24:]]) == -1
