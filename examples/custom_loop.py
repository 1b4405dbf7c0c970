"""A data-parallel training loop in one process, written with the collectives.

It uses every GPU, and the CPU too if there is only one. With none it uses three virtual devices.
"""

import copy

import torch
from torch import nn

import pydevsync
from pydevsync.testing import enable_virtual_devices


def choose_devices() -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if len(gpus) >= 2:
        return gpus
    if gpus:
        return [gpus[0], torch.device("cpu")]
    return enable_virtual_devices(3)


def main() -> None:
    devices = choose_devices()
    print(f"Training on {', '.join(map(str, devices))}.")
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 5))
    replicas = [copy.deepcopy(whole).to(device) for device in devices]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (whole, *replicas)]

    print(f"step  {len(devices)} devices  one device")
    for step in range(8):
        features = torch.randn(100, 20)
        batch = {"features": features, "labels": features[:, :5].argmax(1)}

        # Each device divides by the size of the whole batch, so uneven pieces add up to its mean.
        losses = [
            pydevsync.cross_entropy(model(piece["features"]), piece["labels"], normalizer=100)
            for model, piece in zip(replicas, pydevsync.scatter(batch, devices), strict=True)
        ]
        loss = pydevsync.reduce(losses)
        loss.backward()
        pydevsync.all_reduce_([[p.grad for p in model.parameters()] for model in replicas])

        expected = nn.functional.cross_entropy(whole(features), batch["labels"])
        expected.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        print(f"{step:4}  {loss.item():9.5f}  {expected.item():10.5f}")

    for model in replicas:
        torch.testing.assert_close(pydevsync.migrate(model.state_dict(), "cpu"), whole.state_dict())
    print("Every replica has the weights of the one-device run.")


if __name__ == "__main__":
    main()
