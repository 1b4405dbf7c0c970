"""The training loop of custom_loop.py, with one process for each device.

Run it with python, or with torchrun on one machine or several.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

import pydevsync
from pydevsync import distributed

STEPS = 8


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 5))


def make_batch(step: int) -> dict[str, Tensor]:
    features = torch.randn(101, 20, generator=torch.Generator().manual_seed(step))
    return {"features": features, "labels": features[:, :5].argmax(1)}


def train_on_rank() -> dict[str, Tensor]:
    """Train this rank's replica on its chunk of each batch, and return the weights."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        device = torch.device("cpu")
    is_first_rank = dist.get_rank() == 0
    model = make_model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(STEPS):
        chunk = distributed.scatter(make_batch(step) if is_first_rank else None)
        logits = model(chunk["features"].to(device))
        # This is the loss of the whole batch, so the ranks' gradients add up to its gradient.
        loss = distributed.sharded_cross_entropy(logits, chunk["labels"], dim=0)
        loss.backward()
        distributed.all_reduce_([parameter.grad for parameter in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        if is_first_rank:
            print(f"step {step}: loss {loss.item():.5f} on {dist.get_world_size()} ranks")
    return model.state_dict()


def train_in_one_process() -> dict[str, Tensor]:
    """Take the same steps in plain torch, and return the weights."""
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(STEPS):
        batch = make_batch(step)
        nn.functional.cross_entropy(model(batch["features"]), batch["labels"]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def main() -> None:
    weights_by_rank = pydevsync.launch(train_on_rank)
    expected_weights = train_in_one_process()
    for weights in weights_by_rank:
        torch.testing.assert_close(weights, expected_weights)
    print(f"Each of {len(weights_by_rank)} ranks has the weights of the one-process run.")


if __name__ == "__main__":
    main()
