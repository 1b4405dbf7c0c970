"""DataParallel: the host's time for a step, and where its memory goes."""

import gc
import tracemalloc
from collections.abc import Iterator

import torch
from case import OURS, Case, Config, Work
from torch import Tensor, nn

import pydevsync
from pydevsync._devices import accelerators
from pydevsync.testing._comm import stock_data_parallel

STOCK = "nn.DataParallel"


class MostlyIdle(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers[0](x)


def _growth(step: Work) -> dict[str, float]:
    def held() -> int:
        gc.collect()
        on_devices = sum(map(torch.accelerator.memory_allocated, accelerators()))
        return tracemalloc.get_traced_memory()[0] + on_devices

    tracemalloc.start()
    marks = []
    for steps in (100, 1000):
        for _ in range(steps):
            step()
        marks.append(held())
    tracemalloc.stop()
    return {"bytes gained in 1000 steps": marks[1] - marks[0]}


def _host_time(layers: int) -> Case:
    devices = accelerators()[:4]
    model, x = MostlyIdle(layers).to(devices[0]), torch.randn(16, 8).to(devices[0])

    def step_of(wrapper: nn.Module) -> Work:
        def step() -> list[Tensor]:
            model.zero_grad()
            output = wrapper(x)
            output.sum().backward()
            return [output, model.layers[0].weight.grad]

        return step

    return Case(
        f"a step on {len(devices)} devices, {layers} layers of which one runs",
        {
            OURS: step_of(pydevsync.DataParallel(model, devices)),
            STOCK: step_of(nn.DataParallel(model, devices)),
        },
        targets={STOCK: 3} if layers == 200 else {},
        observe=_growth if layers == 2 else None,
    )


def _cost_of_the_check() -> Case:
    """The harness compares the contenders before it times them, which is the first step."""
    devices = accelerators()[:4]
    model = nn.Bilinear(8, 8, 8).to(devices[0])
    x = torch.randn(16, 8).to(devices[0])
    checked = pydevsync.DataParallel(model, devices)
    unchecked = pydevsync.DataParallel(model, devices, check=False)
    return Case(
        "a forward pass of one tiny layer, after the first",
        {OURS: lambda: checked(x, x), "check=False": lambda: unchecked(x, x)},
        targets={"check=False": 0.97},
    )


def _balance() -> Case:
    devices = accelerators()[:4]
    head, x = nn.Linear(16, 4000).to(devices[0]), torch.randn(1024, 16)
    labels = torch.randint(4000, (1024,)).to(devices[0])
    ours, stock = (
        pydevsync.DataParallel(head, devices, gather_outputs=False),
        nn.DataParallel(head, devices),
    )

    def step(loss: Tensor) -> list[Tensor]:
        return [loss, *torch.autograd.grad(loss, head.weight)]

    def peaks(work: Work) -> dict[str, float]:
        before = list(map(torch.accelerator.memory_allocated, devices))
        for device in devices:
            torch.accelerator.reset_peak_memory_stats(device)
        work()
        first, *others = (
            torch.accelerator.max_memory_allocated(d) - b
            for d, b in zip(devices, before, strict=True)
        )
        return {"first device's peak over the others'": first / max(others)}

    return Case(
        "a head and its loss, 1024 x 4000",
        {
            OURS: lambda: step(pydevsync.sharded_cross_entropy(ours(x), labels, dim=0)),
            STOCK: lambda: step(nn.functional.cross_entropy(stock(x.to(devices[0])), labels)),
        },
        observe=peaks,
    )


def _all(config: Config) -> Iterator[Case]:
    yield from map(_host_time, (200,) if config.quick else (2, 20, 200, 2000))
    yield _cost_of_the_check()
    yield _balance()


def cases(config: Config) -> Iterator[Case]:
    if config.device.type == "cuda" and torch.cuda.device_count() > 1:
        yield from _all(config)


def virtual_cases(config: Config) -> Iterator[Case]:
    with stock_data_parallel():
        yield from _all(config)
