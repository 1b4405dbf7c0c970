"""A data-parallel training loop in one process, written with the collectives.

It uses every GPU, and the CPU too if there is only one. With none it uses three virtual devices.
A reference model takes the same steps on one device, and the two must end with the same weights.
"""

import copy

import torch
from torch import nn

import pydevsync
from pydevsync.testing import enable_virtual_devices

STEPS = 8
BATCH_SIZE = 100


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
    reference = nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 5))
    replicas = [copy.deepcopy(reference).to(device) for device in devices]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (reference, *replicas)]

    print(f"step  {len(devices)} devices  one device")
    for step in range(STEPS):
        features = torch.randn(BATCH_SIZE, 20)
        batch = {"features": features, "labels": features[:, :5].argmax(1)}

        losses = []
        for replica, chunk in zip(replicas, pydevsync.scatter(batch, devices), strict=True):
            logits = replica(chunk["features"])
            # Each divides by the size of the whole batch, so uneven chunks add up to its mean.
            losses.append(pydevsync.cross_entropy(logits, chunk["labels"], normalizer=BATCH_SIZE))
        loss = pydevsync.reduce(losses)
        loss.backward()
        gradients = [[weight.grad for weight in replica.parameters()] for replica in replicas]
        pydevsync.all_reduce_(gradients)

        reference_loss = nn.functional.cross_entropy(reference(features), batch["labels"])
        reference_loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        print(f"{step:4}  {loss.item():9.5f}  {reference_loss.item():10.5f}")

    for replica in replicas:
        weights = pydevsync.migrate(replica.state_dict(), "cpu")
        torch.testing.assert_close(weights, reference.state_dict())
    print("Every replica has the weights of the one-device run.")


if __name__ == "__main__":
    main()
