"""How many devices `enable_pipeline` keeps busy in a training step, and at what cost.

The model is a Qwen2 whose layers are split evenly over the devices by a device map, unless the case
names transformers' own map, which is uneven. On virtual devices it is 64 wide, and has 8 layers and
8 micro-batches of 2 x 64 tokens, unless the case says otherwise. With two GPUs or more, a model of
16 layers of width 1024 also gives real seconds, on a batch of 32 x 512 tokens.

- The peers run the same map on the whole batch, or in a Python loop over its micro-batches.
  `torch.distributed.pipelining` needs a process for each device, so it is not measured.
- The busy devices are an average from `pydevsync.testing.timeline`, a simulation in which only
  matrix products take time. It bounds the overlap, and predicts no seconds. The ideal is what a
  chain of stages with this map's work could reach on this many micro-batches. A tied head gives the
  first device two stages, so such a map can pass it.
- Our extra host time is mostly a function mode, which sees every torch call. It weighs most on a
  model as small as this one.
- Peak memory includes the weights. It is given for the device on which it grows most.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from case import OURS, Case, Comparison, Config, Figures, LazyCase, Work
from meters import measure_accelerator_peaks
from torch import Tensor, nn

import pydevsync
from families import missing
from pydevsync._devices import accelerators
from pydevsync.testing import timeline

UNPIPELINED = "no pipeline"
LOOP = "a loop over micro-batches"

BUSY = "busy devices (simulated)"
IDEAL = "busy devices in an ideal chain"
SHARE_OF_IDEAL = "times the ideal"
OVER_UNPIPELINED_PEAK = "times the peak memory with no pipeline"

# What we aim for with a map that transformers chose, whose ideal depends on how uneven it is.
_MIN_SHARE_OF_IDEAL = 0.85


class Setup(NamedTuple):
    """A Qwen2, its device map and its micro-batches.

    Attributes:
        min_busy: The least average of busy devices that we aim for.
        auto_map: Let transformers choose the map, and do not split the layers evenly.
        tied: The head shares the embedding's weight, and so is on the first device.
        rotary_on_last: The rotary tables are on the last device, and not on the first.
        reentrant: The kind of activation checkpoints, or None for none.
    """

    devices: int
    min_busy: float | None = None
    layers: int = 8
    micro_batches: int = 8
    vocabulary: int = 64
    auto_map: bool = False
    tied: bool = False
    rotary_on_last: bool = False
    reentrant: bool | None = None


SETUPS = {
    "2 devices": Setup(2, min_busy=1.65),
    "4 devices": Setup(4, min_busy=2.6),
    "4 devices, rotary tables on the last": Setup(4, min_busy=2.6, rotary_on_last=True),
    "4 devices, checkpoints": Setup(4, min_busy=2.6, rotary_on_last=True, reentrant=False),
    "4 devices, reentrant checkpoints": Setup(4, min_busy=2.6, rotary_on_last=True, reentrant=True),
    "4 devices, tied head on the first": Setup(4, min_busy=2.3, rotary_on_last=True, tied=True),
    "8 devices, 32 layers, 32 micro-batches": Setup(
        8, min_busy=5.5, layers=32, micro_batches=32, rotary_on_last=True
    ),
    "4 devices, transformers' own map": Setup(4, vocabulary=2048, auto_map=True),
    "4 devices, transformers' own map, tied head": Setup(
        4, vocabulary=2048, auto_map=True, tied=True
    ),
}
_QUICK_SETUPS = {"2 devices, 2 tiny layers": Setup(2, min_busy=1.2, layers=2, micro_batches=2)}


def _make_qwen(setup: Setup, width: int) -> nn.Module:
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


def _make_auto_map(model: nn.Module, devices: int) -> dict[str, int]:
    from transformers.integrations.accelerate import get_balanced_memory, infer_auto_device_map

    unsplit_classes = ["Qwen2DecoderLayer"]
    ample_memory = dict.fromkeys(range(devices), 1 << 40)
    max_memory = get_balanced_memory(model, ample_memory, unsplit_classes)
    return infer_auto_device_map(model, max_memory, unsplit_classes)


def _make_even_map(setup: Setup) -> dict[str, int]:
    last_device = setup.devices - 1
    layers = {f"model.layers.{i}": i * setup.devices // setup.layers for i in range(setup.layers)}
    return {
        **layers,
        "model.embed_tokens": 0,
        "model.rotary_emb": last_device if setup.rotary_on_last else 0,
        "model.norm": last_device,
        "lm_head": 0 if setup.tied else last_device,
    }


def make_split_qwen(setup: Setup, width: int) -> nn.Module:
    """Return a Qwen2 that is dispatched over the accelerators. Its weights are always the same."""
    from accelerate import dispatch_model

    model = _make_qwen(setup, width)
    indices = _make_auto_map(model, setup.devices) if setup.auto_map else _make_even_map(setup)
    device_names = [str(device) for device in accelerators()]
    device_map = {name: device_names[index] for name, index in indices.items()}
    # accelerate knows a tied weight by its address, which must not be freed and used again.
    _old_weights = model.state_dict()
    return dispatch_model(model, device_map, main_device=device_names[0])


def _take_step(model: nn.Module, batches: Sequence[Tensor]) -> Tensor:
    outputs = [model(batch, labels=batch) for batch in batches]
    loss = torch.stack([output.loss for output in outputs]).mean()
    loss.backward()
    model.zero_grad()
    return loss


def _make_steps(
    model: nn.Module, setup: Setup, *, rows: int, sequence_length: int
) -> dict[str, Work]:
    """Return each contender's training step. Ours runs on a copy of ``model``."""
    model_copy = make_split_qwen(setup, model.config.hidden_size)
    pipelined = pydevsync.enable_pipeline(model_copy, micro_batches=setup.micro_batches)
    ids = torch.randint(setup.vocabulary, (rows, sequence_length)).to(accelerators()[0])
    return {
        OURS: functools.partial(_take_step, pipelined, [ids]),
        UNPIPELINED: functools.partial(_take_step, model, [ids]),
        LOOP: functools.partial(_take_step, model, ids.chunk(setup.micro_batches)),
    }


def _simulate_overlap(step: Work) -> Figures:
    with timeline(peer_bandwidth=math.inf, host_bandwidth=math.inf) as simulation:
        step()
    return {BUSY: simulation.overlap}


def _simulate_ideal(step: Work, micro_batches: int) -> Figures:
    """Return the busy devices of a perfect pipeline over this step's stages, and our share."""
    with timeline(peer_bandwidth=math.inf, host_bandwidth=math.inf) as simulation:
        step()
    total_work = sum(simulation.busy.values())
    largest_work = max(simulation.busy.values())
    # The first micro-batch passes all stages, and each later one adds the slowest stage's time.
    ideal_span = (total_work + (micro_batches - 1) * largest_work) / micro_batches
    ideal = total_work / ideal_span
    return {IDEAL: ideal, SHARE_OF_IDEAL: simulation.overlap / ideal}


def _measure_peaks(step: Work, model: nn.Module, device_count: int) -> list[int]:
    """Return what each device would hold at most, if it had only one contender's weights."""
    peaks = measure_accelerator_peaks(step, accelerators()[:device_count])
    for parameter in model.parameters():
        peaks[parameter.device.index] += parameter.nbytes
    return peaks


def _make_simulated_case(name: str, setup: Setup, config: Config) -> Case:
    model = make_split_qwen(setup, width=16 if config.quick else 64)
    sequence_length = 8 if config.quick else 64
    steps = _make_steps(model, setup, rows=2 * setup.micro_batches, sequence_length=sequence_length)

    def observe_ours() -> Figures:
        our_peaks = _measure_peaks(steps[OURS], model, setup.devices)
        unpipelined_peaks = _measure_peaks(steps[UNPIPELINED], model, setup.devices)
        ratios = [
            our_peak / unpipelined_peak
            for our_peak, unpipelined_peak in zip(our_peaks, unpipelined_peaks, strict=True)
            if unpipelined_peak > 0  # transformers' map may leave a device empty
        ]
        figures = _simulate_ideal(steps[OURS], setup.micro_batches)
        return figures | {OVER_UNPIPELINED_PEAK: max(ratios)}

    if setup.min_busy is None:
        at_least = {SHARE_OF_IDEAL: _MIN_SHARE_OF_IDEAL}
    else:
        at_least = {BUSY: setup.min_busy}
    return Case(
        name,
        dict(steps),
        comparisons=[Comparison(OURS, LOOP, at_most=1.3)],
        profile_memory=False,
        observe=_simulate_overlap,
        observe_ours=observe_ours,
        observed_at_most={OVER_UNPIPELINED_PEAK: 1.15},
        observed_at_least=at_least,
    )


def eight_device_cases(config: Config) -> Iterator[LazyCase]:
    if missing("transformers", "accelerate"):
        return
    setups = _QUICK_SETUPS if config.quick else SETUPS
    for name, setup in setups.items():
        yield LazyCase(name, functools.partial(_make_simulated_case, name, setup, config))


def _make_gpu_case(name: str, setup: Setup, config: Config) -> Case:
    model = make_split_qwen(setup, width=64 if config.quick else 1024)
    steps = _make_steps(model, setup, rows=32, sequence_length=64 if config.quick else 512)
    return Case(name, dict(steps), tolerance=1e-3, profile_memory=False)


def cases(config: Config) -> Iterator[LazyCase]:
    """Yield the cases that give real seconds, on a machine with two GPUs or more."""
    if config.device.type == "cpu" or missing("transformers", "accelerate"):
        return
    for gpus in (2, 4, 8):
        if gpus <= len(accelerators()):
            name = f"a training step on {gpus} GPUs"
            setup = Setup(gpus, layers=16, vocabulary=8192)
            yield LazyCase(name, functools.partial(_make_gpu_case, name, setup, config))
