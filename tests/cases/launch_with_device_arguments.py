"""Prints where two workers, each with a virtual device, find the arguments of launch."""

import torch

import pydevsync
from pydevsync.testing import enable_virtual_devices

DEVICES = enable_virtual_devices(3)


def describe(tensor, layer, on_cpu):
    devices = [str(value.device) for value in (tensor, layer.weight, on_cpu)]
    return devices, tensor.tolist()


if __name__ == "__main__":
    tensor = torch.arange(2, device=DEVICES[0])
    layer = torch.nn.Linear(1, 1).to(DEVICES[2])
    print(pydevsync.launch(describe, 2, args=(tensor, layer, torch.ones(1))))
