"""DataParallel: the host's time for a step, the bytes that it moves, and where its memory goes."""

import copy
import gc
import importlib.util
import tracemalloc
from collections.abc import Iterator

import torch
from case import OURS, Case, Config, Work
from torch import Tensor, nn

import pydevsync
from pydevsync._backends import backend_for
from pydevsync._backends.reference import REFERENCE
from pydevsync._devices import accelerators
from pydevsync.testing import traffic
from pydevsync.testing._comm import stock_data_parallel

STOCK = "nn.DataParallel"
BYTES_OVER_DDP = "bytes between devices, over DDP's 2(n - 1) times the trained bytes"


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


def _host_time(layers: int, *, weights_change: bool) -> Case:
    devices = accelerators()[:4]
    model = MostlyIdle(layers).to(devices[0])
    x = torch.randn(16, 8).to(devices[0])
    parameters = list(model.parameters())

    def step_of(wrapper: nn.Module) -> Work:
        def step() -> list[Tensor]:
            model.layers[0].zero_grad()
            if weights_change:  # the mark that an optimizer leaves, without its time
                torch.autograd.graph.increment_version(parameters)
            output = wrapper(x)
            output.sum().backward()
            return [output, model.layers[0].weight.grad]

        return step

    weights = "new weights" if weights_change else "the same weights"
    return Case(
        f"a step on {len(devices)} devices, {layers} layers of which one runs, {weights}",
        {
            OURS: step_of(pydevsync.DataParallel(model, devices)),
            STOCK: step_of(nn.DataParallel(model, devices)),
        },
        targets={STOCK: 3} if layers == 200 else {},
        observe=_growth if layers == 2 else None,
    )


def _real_weights(width: int, *, is_frozen: bool) -> Case:
    """Moving the weights is most of this step, since each device has only two rows."""
    devices = accelerators()[:4]
    body = nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))
    model = nn.Sequential(body.requires_grad_(not is_frozen), nn.Linear(width, 8)).to(devices[0])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    x = torch.randn(2 * len(devices), width).to(devices[0])

    def step_of(wrapper: nn.Module) -> Work:
        def step() -> list[Tensor]:
            torch.autograd.graph.increment_version(trained)
            output = wrapper(x)
            return [output, torch.autograd.grad(output.sum(), trained)[0]]

        return step

    megabytes = sum(parameter.nbytes for parameter in body.parameters()) / 1e6
    kind = "frozen" if is_frozen else "trained"
    return Case(
        f"a step on {len(devices)} devices, {megabytes:.0f} MB of {kind} weights",
        {
            OURS: step_of(pydevsync.DataParallel(model, devices)),
            STOCK: step_of(nn.DataParallel(model, devices)),
        },
    )


class LowRankAdapter(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


class LlamaWithAdapters(nn.Module):
    """A frozen Llama with LoRA of rank 8 on its queries and values. It returns only its loss."""

    def __init__(self, width: int, layers: int) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        config = LlamaConfig(
            vocab_size=2000,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=layers,
            num_attention_heads=4,
        )
        self.llama = LlamaForCausalLM(config).requires_grad_(False)
        for layer in self.llama.model.layers:
            layer.self_attn.q_proj = LowRankAdapter(layer.self_attn.q_proj, rank=8)
            layer.self_attn.v_proj = LowRankAdapter(layer.self_attn.v_proj, rank=8)

    def forward(self, ids: Tensor) -> Tensor:
        return self.llama(input_ids=ids, labels=ids, use_cache=False).loss.view(1)


def _lora(width: int, layers: int) -> Case:
    devices = accelerators()[:4]
    model = LlamaWithAdapters(width, layers).to(devices[0])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    ids = torch.randint(2000, (len(devices), 16)).to(devices[0])
    ddp_bytes = 2 * (len(devices) - 1) * sum(parameter.nbytes for parameter in trained)

    def step_of(wrapper: nn.Module) -> Work:
        def step() -> list[Tensor]:
            torch.autograd.graph.increment_version(trained)
            loss = wrapper(ids).mean()
            return [loss, torch.autograd.grad(loss, trained)[0]]

        return step

    def bytes_moved(work: Work) -> dict[str, float]:
        with traffic() as moved:
            work()
        return {BYTES_OVER_DDP: moved.bytes / ddp_bytes}

    is_counted = devices[0].type != "cuda"
    return Case(
        f"a LoRA step of a Llama with {layers} layers of {width}, on {len(devices)} devices",
        {
            # A loss with one row for each chunk is no output that the check could agree with.
            OURS: step_of(pydevsync.DataParallel(model, devices, check=False)),
            STOCK: step_of(nn.DataParallel(model, devices)),
        },
        observe=bytes_moved if is_counted else None,
        observed_at_most={BYTES_OVER_DDP: 1.5} if is_counted else {},
    )


def _sync_batch_norm() -> Case:
    devices = accelerators()[:4]
    layers = [module for _ in range(4) for module in (nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))]
    model = nn.Sequential(*layers).to(devices[0])
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    x = torch.randn(16, 8, 4, 4).to(devices[0])

    def step_of(module: nn.Module) -> Work:
        def step() -> list[Tensor]:
            output = module(x)
            output.sin().sum().backward()
            return [output]

        return step

    return Case(
        f"a step with 4 tiny SyncBatchNorm layers, on {len(devices)} devices",
        {
            OURS: step_of(pydevsync.DataParallel(converted, devices)),
            "one device": step_of(model),
            "nn.DataParallel, by chunk": step_of(nn.DataParallel(model, devices)),
        },
        unchecked=("nn.DataParallel, by chunk",),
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
    for layers in (200,) if config.quick else (2, 20, 200, 2000):
        yield _host_time(layers, weights_change=True)
    yield _host_time(200, weights_change=False)
    for is_frozen in (False, True):
        yield _real_weights(256 if config.quick else 2048, is_frozen=is_frozen)
    if importlib.util.find_spec("transformers") is not None:
        yield _lora(64, layers=1) if config.quick else _lora(256, layers=4)
    yield _sync_batch_norm()
    yield _cost_of_the_check()
    yield _balance()


def _fingerprints(count: int, size: int, device: torch.device) -> Case:
    weights = [torch.randn(size, device=device) for _ in range(count)]
    return Case(
        f"fingerprints of {count} tensors of {size:,} float32",
        {
            OURS: lambda: [backend_for(device).fingerprint_many(weights)],
            "plain torch": lambda: [REFERENCE.fingerprint_many(weights)],
            "a sum of each": lambda: [weight.sum() for weight in weights],
        },
        traffic=sum(weight.nbytes for weight in weights),
        tolerance=0,
        unchecked=("a sum of each",),
    )


def cases(config: Config) -> Iterator[Case]:
    yield _fingerprints(16, 1 << 14 if config.quick else 1 << 22, config.device)
    if config.device.type == "cuda" and torch.cuda.device_count() > 1:
        yield from _all(config)


def virtual_cases(config: Config) -> Iterator[Case]:
    with stock_data_parallel():
        yield from _all(config)
