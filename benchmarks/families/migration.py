"""migrate. On the CPU alone nothing can travel, so there it casts."""

import tracemalloc
from collections.abc import Iterator
from typing import Any

import torch
from case import OURS, Case, Config, Work

import pydevsync
from families import missing, transfers
from pydevsync._devices import accelerators

LOOP, ACCELERATE = "a .to() loop", "accelerate"


def _through(tree: dict[str, torch.Tensor], stops: list[torch.device], name: str) -> Case:
    def via(move: Any, start: Any = tree) -> Work:
        def work() -> Any:
            moved = start
            for stop in stops:
                moved = move(moved, stop)
            return moved

        return work

    def accelerate(moved: Any, stop: torch.device) -> Any:
        from accelerate.utils import send_to_device

        return send_to_device(moved, stop)

    def tensordict(moved: Any, stop: torch.device) -> Any:
        from tensordict import TensorDict

        return TensorDict(dict(moved.items())).to(stop, non_blocking=False)

    return Case(
        name,
        {
            OURS: via(pydevsync.migrate),
            LOOP: via(lambda moved, stop: {key: value.to(stop) for key, value in moved.items()}),
            ACCELERATE: missing("accelerate") or via(accelerate),
            "tensordict": missing("tensordict") or via(tensordict),
        },
    )


def _small(count: int, device: torch.device) -> dict[str, torch.Tensor]:
    dtypes = torch.float32, torch.int64, torch.bfloat16
    return {f"t{i}": (torch.rand(64) * 9).to(device, dtypes[i % 3]) for i in range(count)}


def _cast(tensors: list[torch.Tensor], name: str) -> Case:
    return Case(
        f"{name}, cast to bf16",
        {
            OURS: lambda: pydevsync.migrate(tensors, tensors[0].device, dtype=torch.bfloat16),
            LOOP: lambda: [tensor.to(torch.bfloat16) for tensor in tensors],
        },
    )


def _python_bytes(work: Work) -> dict[str, float]:
    tracemalloc.start()
    count = len(work())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"Python bytes a leaf": peak / count}


def cases(config: Config) -> Iterator[Case]:
    device, host = config.device, torch.device("cpu")
    megabytes = 16 if config.quick else 256
    large = torch.rand(megabytes << 18)
    if device != host:
        case = _through(_small(1000, host), [device, host], "1000 small tensors, there and back")
        case.targets = {LOOP: 3, ACCELERATE: 1}
        yield case
        case = _through({"x": large}, [device], f"one tensor of {megabytes} MB, host to device")
    else:
        case = _cast([large], f"one tensor of {megabytes} MB")
    case.targets = {LOOP: 0.97}
    yield case
    for count in (1000,) if config.quick else (1000, 10_000, 100_000):
        case = _cast([torch.rand(16, device=device) for _ in range(count)], f"{count} leaves")
        case.targets = {LOOP: 1} if count == 1000 else {}
        case.observe, case.profile_memory = _python_bytes, False
        yield case


def virtual_cases(config: Config) -> Iterator[Case]:
    first, second, *_ = accelerators()
    large = {"x": torch.rand(1 << (20 if config.quick else 24)).to(first)}
    for tree, name in [
        (_small(240, first), "240 small tensors of 3 dtypes"),
        (large, "one large tensor"),
    ]:
        case = _through(tree, [second], name)
        case.observe = transfers
        yield case
