"""enable_pipeline on a split Qwen2: busy devices, host time, peaks, and seconds on GPUs.

The timeline counts matrix products alone. It bounds the overlap, and predicts no seconds.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from case import OURS, Case, Comparison, Config, LazyCase, Work

import pydevsync
from families import missing
from pydevsync._devices import accelerators
from pydevsync.testing import timeline

STOCK, LOOP = "the stock split", "a loop over micro-batches"
BUSY = "busy devices (timeline)"
SHORTFALL = "the target over that"
PEAK = "times the stock peak, on the worst device"


class Setup(NamedTuple):
    devices: int
    least_busy: float | None  # None for 85% of the map's own ideal
    layers: int = 8
    micro_batches: int = 8
    tied: bool = False
    rotary_device: int = 0
    reentrant: bool | None = None
    vocabulary: int = 64


SETUPS = {
    "2 devices": Setup(2, 1.65),
    "4 devices": Setup(4, 2.6),
    "4 devices, rotary tables on the last": Setup(4, 2.6, rotary_device=-1),
    "4 devices, checkpoints": Setup(4, 2.6, rotary_device=-1, reentrant=False),
    "4 devices, reentrant checkpoints": Setup(4, 2.6, rotary_device=-1, reentrant=True),
    "4 devices, head tied to the first": Setup(4, 2.3, tied=True, rotary_device=-1),
    "8 devices, 32 layers": Setup(8, 5.5, layers=32, micro_batches=32, rotary_device=-1),
    "4 devices, transformers' own map": Setup(4, None, vocabulary=2048),
    "4 devices, transformers' own map, tied": Setup(4, None, tied=True, vocabulary=2048),
}


def qwen(setup: Setup, width: int) -> Any:
    from transformers import Qwen2Config, Qwen2ForCausalLM

    torch.manual_seed(0)
    config = Qwen2Config(
        vocab_size=setup.vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=setup.layers,
        num_attention_heads=4,
        num_key_value_heads=4,
        tie_word_embeddings=setup.tied,
        use_cache=False,
    )
    model = Qwen2ForCausalLM(config).train()
    if setup.reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": setup.reentrant})
    return model


def _indices_by_layer(model: Any, setup: Setup) -> dict[str, int]:
    count = setup.devices
    if setup.least_busy is None:
        from transformers.integrations.accelerate import get_balanced_memory, infer_auto_device_map

        blocks = ["Qwen2DecoderLayer"]
        limits = get_balanced_memory(model, dict.fromkeys(range(count), 1 << 40), blocks)
        return infer_auto_device_map(model, limits, blocks)
    indices = {f"model.layers.{i}": i * count // setup.layers for i in range(setup.layers)}
    indices |= {"model.embed_tokens": 0, "model.rotary_emb": setup.rotary_device % count}
    return indices | {"model.norm": count - 1, "lm_head": 0 if setup.tied else count - 1}


def split_qwen(setup: Setup, width: int) -> Any:
    from accelerate import dispatch_model

    model = qwen(setup, width)
    names = list(map(str, accelerators()))
    places = {name: names[index] for name, index in _indices_by_layer(model, setup).items()}
    # accelerate knows a tied weight by its address, which must not be freed and used again.
    _weights = model.state_dict()
    return dispatch_model(model, places, main_device=names[0])


def _steps(setup: Setup, *, width: int, rows: int, length: int) -> dict[str, Any]:
    """Return three ways to take one training step."""
    model = split_qwen(setup, width)
    twin = pydevsync.enable_pipeline(split_qwen(setup, width), micro_batches=setup.micro_batches)
    ids = torch.randint(setup.vocabulary, (rows, length)).to(accelerators()[0])

    def step(trained: Any, batches: Sequence[torch.Tensor]) -> torch.Tensor:
        outputs = [trained(batch, labels=batch) for batch in batches]
        loss = torch.stack([output.loss for output in outputs]).mean()
        loss.backward()
        trained.zero_grad()
        return loss

    return {
        OURS: functools.partial(step, twin, [ids]),
        STOCK: functools.partial(step, model, [ids]),
        LOOP: functools.partial(step, model, ids.chunk(setup.micro_batches)),
    }


def _replayed(work: Work) -> Any:
    with timeline(peer_bandwidth=math.inf, host_bandwidth=math.inf) as line:
        work()
    return line


def _peaks(work: Work, weights: Sequence[int]) -> list[int]:
    """Return what each device would hold at most, if it had just one contender's weights."""
    indices = range(len(weights))
    before = list(map(torch.accelerator.memory_allocated, indices))
    for index in indices:
        torch.accelerator.reset_peak_memory_stats(index)
    work()
    return [torch.accelerator.max_memory_allocated(i) - before[i] + weights[i] for i in indices]


def _simulated(name: str, setup: Setup, config: Config) -> Case:
    sizes = {"width": 16, "length": 8} if config.quick else {"width": 64, "length": 64}
    steps = _steps(setup, rows=2 * setup.micro_batches, **sizes)
    weights = [0] * setup.devices
    for parameter in steps[STOCK].args[0].parameters():
        weights[parameter.device.index] += parameter.nbytes

    def observe(work: Work) -> dict[str, float]:
        line = _replayed(work)
        if work is not steps[OURS]:
            return {BUSY: line.overlap}
        total, most = sum(line.busy.values()), max(line.busy.values())
        ideal = setup.micro_batches * total / (total + (setup.micro_batches - 1) * most)
        peaks = zip(_peaks(work, weights), _peaks(steps[STOCK], weights), strict=True)
        return {
            BUSY: line.overlap,
            "ideal for a chain of these stages": ideal,
            SHORTFALL: (setup.least_busy or 0.85 * ideal) / line.overlap,
            PEAK: max(ours / stock for ours, stock in peaks if stock),
        }

    return Case(
        name,
        steps,
        comparisons=[Comparison(OURS, LOOP, at_most=1.3)],
        observe=observe,
        observed_at_most={SHORTFALL: 1, PEAK: 1.15},
        profile_memory=False,
    )


def eight_device_cases(config: Config) -> Iterator[LazyCase]:
    if missing("transformers") or missing("accelerate"):
        return
    quick = {"2 devices, 2 layers": Setup(2, 1.2, layers=2, micro_batches=2)}
    for name, setup in (quick if config.quick else SETUPS).items():
        yield LazyCase(name, functools.partial(_simulated, name, setup, config))


def _real(name: str, setup: Setup, config: Config) -> Case:
    sizes = {"width": 64, "length": 64} if config.quick else {"width": 1024, "length": 512}
    return Case(name, _steps(setup, rows=32, **sizes), tolerance=1e-3, profile_memory=False)


def cases(config: Config) -> Iterator[LazyCase]:
    """Real seconds, on a machine with two GPUs or more."""
    if config.device.type == "cpu" or missing("transformers") or missing("accelerate"):
        return
    for count in (2, 4, 8):
        if count <= len(accelerators()):
            name = f"a training step on {count} GPUs"
            setup = Setup(count, 0, layers=16, vocabulary=8192)
            yield LazyCase(name, functools.partial(_real, name, setup, config))
