"""Which device stands in for a missing one, on a machine whose number of GPUs is mocked."""

import numpy as np
import pytest
import torch

from pydevsync._align.missing import devices, log


@pytest.fixture
def set_gpu_count(monkeypatch):
    monkeypatch.setattr(devices, "enabled", True)
    monkeypatch.setattr(devices, "_known_to_exist", set())
    monkeypatch.setattr(log, "_repairs", {})
    monkeypatch.setattr(log, "_announced_categories", {})

    def set_count(count):
        monkeypatch.setattr(devices, "_device_count", lambda device_type: count)

    return set_count


@pytest.mark.parametrize(
    ("gpu_count", "device", "expected"),
    [
        (0, "cuda", "cpu"),
        (0, "cuda:-1", "cpu"),
        (0, np.int64(3), "cpu"),
        (2, "cuda:2", "cuda:0"),
        (2, torch.device("cuda:5"), "cuda:1"),
        (3, 301, "cuda:1"),
    ],
    ids=str,
)
def test_a_missing_device_has_a_stand_in(set_gpu_count, gpu_count, device, expected):
    set_gpu_count(gpu_count)
    assert devices.find_stand_in(device, index_type="cuda") == torch.device(expected)


@pytest.mark.parametrize("device", ["cuda", "cuda:1", 1, -1, True, "meta", "cuda:02", torch.half])
def test_anything_else_is_left_for_torch(set_gpu_count, device):
    set_gpu_count(2)
    assert devices.replace_if_missing(device, index_type="cuda") is device
    assert log.repairs() == []


def test_each_repair_is_recorded_but_only_the_first_is_printed(set_gpu_count, capsys):
    set_gpu_count(2)
    devices.find_stand_in("cuda:2")
    devices.find_stand_in("cuda:3")
    assert capsys.readouterr().err == "pydevsync: cuda:2 is missing; using cuda:0.\n"
    assert [(repair.file, repair.message) for repair in log.repairs()] == [
        (__file__, "cuda:2 is missing; using cuda:0"),
        (__file__, "cuda:3 is missing; using cuda:1"),
    ]
