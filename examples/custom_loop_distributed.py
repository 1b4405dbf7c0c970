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


def train() -> dict[str, Tensor]:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model = make_model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(STEPS):
        piece = distributed.scatter(make_batch(step) if dist.get_rank() == 0 else None)
        logits = model(piece["features"].to(device))
        # The loss of the whole batch, so the ranks' gradients add up to its gradient.
        loss = distributed.sharded_cross_entropy(logits, piece["labels"], dim=0)
        loss.backward()
        distributed.all_reduce_([parameter.grad for parameter in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.5f} on {dist.get_world_size()} ranks")
    return model.state_dict()


def main() -> None:
    results = pydevsync.launch(train)
    whole = make_model()
    for batch in map(make_batch, range(STEPS)):
        whole.zero_grad()
        nn.functional.cross_entropy(whole(batch["features"]), batch["labels"]).backward()
        torch.optim.SGD(whole.parameters(), lr=0.5).step()
    for weights in results:
        torch.testing.assert_close(weights, whole.state_dict())
    print(f"Each of {len(results)} ranks has the weights of the one-process run.")


if __name__ == "__main__":
    main()
