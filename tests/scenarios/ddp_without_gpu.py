"""Spawned workers pass device_ids=[rank] for a CPU model, and the parent waits on a queue."""

import multiprocessing
import tempfile

import torch
import torch.distributed as dist
from torch import nn


def problem():
    torch.manual_seed(0)
    return nn.Linear(4, 3), torch.randn(8, 4)


def worker(rank, store, results):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model, inputs = problem()
    wrapped = nn.parallel.DistributedDataParallel(model, device_ids=[rank], output_device=rank)
    wrapped(inputs.chunk(2)[rank]).square().mean().backward()
    results.put(model.weight.grad.tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            context.Process(target=worker, args=(rank, f"{folder}/store", results))
            for rank in range(2)
        ]
        for process in workers:
            process.start()
        gradients = [results.get(timeout=30) for _ in workers]
        for process in workers:
            process.join()
    model, inputs = problem()
    model(inputs).square().mean().backward()
    torch.testing.assert_close(torch.tensor(gradients), model.weight.grad.expand(2, 3, 4))
    print("ok")
