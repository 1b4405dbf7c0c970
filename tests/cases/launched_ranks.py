"""A worker of test_launch.py that ends well. As a script, it is what torchrun starts."""

from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

import pydevsync


class Description(NamedTuple):
    rank: int
    total: torch.Tensor
    listening_addresses: set[str]


def describe_worker(length):
    connections = psutil.Process().net_connections()
    addresses = {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}
    total = pydevsync.distributed.all_reduce(torch.ones(length))
    return Description(dist.get_rank(), total, addresses)


if __name__ == "__main__":
    results = pydevsync.launch(describe_worker, args=(1,))
    print([(result.rank, result.total.tolist()) for result in results])
