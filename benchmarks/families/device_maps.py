"""The peak memory and balance of the maps of `plan_device_map`, and the time that planning takes.

The models are about 128 wide, with 8 to 12 layers, and run on four virtual devices. The peers are
transformers' `device_map="auto"`, which counts only weights, and a map written by hand with the
same number of layers on each device.

- A peak is `torch.accelerator.max_memory_allocated` over the second of two whole steps with AdamW.
  On a GPU, fragmentation and the workspaces of cuBLAS and cuDNN would come on top.
- The memory that a plan asks for is its predicted peak plus a margin. A measured peak above that
  could run out of memory.
- "Devices that a pipeline could keep busy" is all the work over the busiest device's, in the
  simulation of `pydevsync.testing.timeline`. The time of a step does not show this balance, since
  all virtual devices compute on one CPU.
- One case measures each map that gives three devices consecutive layers, and plans within its peaks
  plus 5%. The plan should fit, and give its busiest device no more work than that map does. The
  times there are those of making one plan, and of measuring one map.
- Llama-3-70B is planned without weights, with checkpoints and a batch of 4 x 2,048 tokens.
"""

import contextlib
import copy
import dataclasses
import functools
import gc
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from case import OURS, Case, Config, Figures, LazyCase, Result, Work
from harness import Row
from meters import read_peak_resident_bytes
from torch import Tensor, nn

import pydevsync
from families import LLAMA3_VOCABULARY, missing
from pydevsync._devices import accelerators
from pydevsync.testing import enable_virtual_devices, timeline

AUTO = 'device_map="auto"'
BY_HAND = "equal layers by hand"

PEAK_ERROR = "% largest error of a predicted peak"
SHARE_OF_NEEDED = "times the memory that the plan asks for, on the worst device"
SHARE_OF_LIMIT = "times a device's memory limit, in the worst plan"
FAILED_PLANS = "maps for whose limits no plan was found"
OVER_MAP_WORK = "times the work of the map's busiest device, in the worst plan"
PLAN_SECONDS = "seconds for a plan"
PROCESS_GIGABYTES = "GB at the peak of the whole process"

DeviceMap = dict[str, int]

_DEVICES = 4


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Keep earlier models, which their hooks hold in cycles, from leaving during a measurement."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@dataclasses.dataclass
class Job:
    """A model on the CPU, and the way in which it is run. The planner's tests use it too."""

    model: nn.Module
    batch: dict[str, Tensor]
    training: bool = True
    autocast: bool = False

    def _autocast_context(self) -> torch.autocast:
        return torch.autocast(accelerators()[0].type, torch.bfloat16, enabled=self.autocast)

    def plan(self, devices: Sequence[int | torch.device] | None, **options: Any) -> DeviceMap:
        """Return the planned map for training with AdamW, which keeps two values for a weight."""
        element_size = max(weight.element_size() for weight in self.model.parameters())
        with self._autocast_context():
            return pydevsync.plan_device_map(
                self.model,
                self.batch,
                devices,
                optimizer_bytes=2 * element_size,
                training=self.training,
                **options,
            )

    def make_step(self, device_map: DeviceMap, batches: int = 1) -> Work:
        """Dispatch a copy of the model, and return its step, which accumulates some batches."""
        from accelerate import dispatch_model

        skip_keys = getattr(self.model, "_skip_keys_device_placement", None)
        model = copy.deepcopy(self.model)
        # accelerate knows a tied weight by its old address, which a virtual device could reuse.
        old_weights = model.state_dict()
        dispatch_model(model, device_map, skip_keys=skip_keys)
        del old_weights
        model.train(self.training)
        first_device = next(iter(device_map.values()))
        batch = pydevsync.migrate(self.batch, first_device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0)

        def step() -> Tensor:
            for _ in range(batches):
                with self._autocast_context(), torch.set_grad_enabled(self.training):
                    loss = model(**batch)["loss"]
                if self.training:
                    loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    @_without_garbage_collection()
    def measured_peaks(self, device_map: DeviceMap, batches: int = 1) -> dict[int, int]:
        """Return the peak of each device in the map, in the second step."""
        indices = set(device_map.values())
        before = {index: torch.accelerator.memory_allocated(index) for index in indices}
        step = self.make_step(device_map, batches)
        step()
        for index in indices:
            torch.accelerator.reset_peak_memory_stats(index)
        step()
        peaks = {index: torch.accelerator.max_memory_allocated(index) for index in indices}
        return {index: peaks[index] - before[index] for index in indices}

    def work(self, device_map: DeviceMap) -> list[float]:
        """Return the simulated time that each device spends on matrix products in a step."""
        step = self.make_step(device_map)
        with timeline() as simulation:
            step()
        return list(simulation.busy.values())


def contiguous_maps(groups: Sequence[Sequence[str]], device_count: int) -> Iterator[DeviceMap]:
    """Yield each way to give the groups of module names, in order, to all of the devices."""
    for cuts in itertools.combinations(range(1, len(groups)), device_count - 1):
        device_map = {}
        bounds = itertools.pairwise([0, *cuts, len(groups)])
        for device, (start, stop) in enumerate(bounds):
            for group in groups[start:stop]:
                device_map |= dict.fromkeys(group, device)
        yield device_map


def _make_auto_map(model: nn.Module) -> DeviceMap:
    """Return transformers' own map for devices of 16 GiB."""
    from transformers.integrations import accelerate

    max_memory = dict.fromkeys(range(_DEVICES), 16 << 30)
    # Its look at the free memory knows no virtual devices, so it gets the limits as they are.
    with mock.patch.object(accelerate, "get_max_memory", dict):
        return dict(accelerate._get_device_map(model, "auto", max_memory, None))


def _make_map_by_hand(plan: DeviceMap) -> DeviceMap:
    """Return a map with equal numbers of layers on each device, for the modules that a plan names.

    A module that is no layer goes with the layer before it. If the plan has it on the first device,
    it stays there, as embeddings and the modules that share their weights must.
    """
    layers = [name for name in plan if name.rpartition(".")[2].isdigit()]
    layer_devices = {name: index * _DEVICES // len(layers) for index, name in enumerate(layers)}
    device_map = {}
    latest_device = 0
    for name, planned_device in plan.items():
        if name in layer_devices:
            latest_device = layer_devices[name]
            device_map[name] = latest_device
        else:
            device_map[name] = 0 if planned_device == 0 else latest_device
    return device_map


def _make_decoder(
    config: Config, architecture: str = "Llama", layers: int = 12, **settings: object
) -> nn.Module:
    import transformers

    width = 16 if config.quick else 128
    model_config = getattr(transformers, f"{architecture}Config")(
        vocab_size=32 * width,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=3 if config.quick else layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
        **settings,
    )
    torch.manual_seed(0)
    return getattr(transformers, f"{architecture}ForCausalLM")(model_config)


def _make_text_batch(config: Config) -> dict[str, Tensor]:
    ids = torch.randint(3, 500, (2, 8) if config.quick else (4, 128))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0  # padding, without which transformers would build no mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def _with_checkpoints(model: nn.Module) -> nn.Module:
    model.gradient_checkpointing_enable()
    return model


def _with_checkpoints_and_fused_head(model: nn.Module) -> nn.Module:
    return pydevsync.patch_transformers(_with_checkpoints(model), fuse_head=True)


def _with_lora(model: nn.Module) -> nn.Module:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


def _make_t5() -> nn.Module:
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 4096, "d_model": 128, "d_kv": 16, "d_ff": 384}
    return T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0))


def _make_vit_job() -> Job:
    from transformers import ViTConfig, ViTForImageClassification

    model_config = ViTConfig(hidden_size=96, intermediate_size=384, image_size=64, patch_size=8)
    batch = {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(2, (8,))}
    return Job(ViTForImageClassification(model_config), batch)


def _list_jobs(config: Config) -> dict[str, Callable[[], Job]]:
    """Return, by name, a function that makes each job."""
    decoder = functools.partial(_make_decoder, config)
    text = _make_text_batch(config)
    jobs = {"Llama": lambda: Job(decoder(), text)}
    if config.quick:
        return jobs
    jobs |= {
        "Llama, inference": lambda: Job(decoder(), text, training=False),
        "Llama, autocast": lambda: Job(decoder(), text, autocast=True),
        "Llama, checkpoints": lambda: Job(_with_checkpoints(decoder()), text),
        "Llama, checkpoints and a fused head": lambda: Job(
            _with_checkpoints_and_fused_head(decoder()), text
        ),
        "Qwen2, tied head": lambda: Job(decoder("Qwen2", tie_word_embeddings=True), text),
        "Mixtral, with a loop over its experts": lambda: Job(
            decoder("Mixtral", layers=8, experts_implementation="eager"), text
        ),
        "T5": lambda: Job(_make_t5(), text),
        "ViT": _make_vit_job,
    }
    if not missing("peft"):
        jobs["Llama, LoRA"] = lambda: Job(_with_lora(decoder()), text)
    return jobs


def _compare_with_prediction(plan: DeviceMap, peaks: dict[int, int]) -> Figures:
    """Return how the measured peaks compare with what each stage of the plan predicted."""
    errors = []
    shares = []
    for stage in plan.stages:
        if stage.layers:
            peak = peaks[stage.device.index]
            errors.append(abs(stage.peak / peak - 1))
            shares.append(peak / stage.needed)
    return {PEAK_ERROR: 100 * max(errors), SHARE_OF_NEEDED: max(shares)}


def _compare_with_peers(name: str, make_job: Callable[[], Job]) -> Case:
    job = make_job()
    plan = job.plan(range(_DEVICES))
    maps = {OURS: plan, AUTO: _make_auto_map(job.model), BY_HAND: _make_map_by_hand(plan)}
    steps = {contender: job.make_step(device_map) for contender, device_map in maps.items()}
    maps_by_step = {steps[contender]: maps[contender] for contender in maps}

    def measure_map(step: Work) -> Figures:
        device_map = maps_by_step[step]
        peaks = job.measured_peaks(device_map)
        work = job.work(device_map)
        figures = {
            "MB on the fullest device": max(peaks.values()) / 1e6,
            "devices that a pipeline could keep busy": sum(work) / max(work),
        }
        if device_map is plan:
            figures |= _compare_with_prediction(plan, peaks)
        return figures

    return Case(
        name,
        dict(steps),
        tolerance=1e-2,
        profile_memory=False,
        observe=measure_map,
        observed_at_most={PEAK_ERROR: 10, SHARE_OF_NEEDED: 1},
    )


def _compare_with_all_maps(name: str, config: Config) -> Case:
    """Return a case that plans within each contiguous map's own peaks, plus 5%."""
    device_count = 3
    job = Job(_make_decoder(config, layers=6), _make_text_batch(config))
    layers = [[f"model.layers.{index}"] for index in range(len(job.model.model.layers))]
    groups = [["model.embed_tokens", "model.rotary_emb"], *layers, ["model.norm"], ["lm_head"]]
    maps = list(contiguous_maps(groups, device_count))

    def plan_within_each_map() -> Figures:
        failed_plans = 0
        share_of_limit = 0.0
        over_map_work = 0.0
        for device_map in maps:
            peaks = job.measured_peaks(device_map)
            limits = {index: int(1.05 * peak) for index, peak in peaks.items()}
            try:
                plan = job.plan(None, max_memory=limits)
            except torch.OutOfMemoryError:
                failed_plans += 1
                continue
            for index, peak in job.measured_peaks(plan).items():
                share_of_limit = max(share_of_limit, peak / limits[index])
            over_map_work = max(over_map_work, max(job.work(plan)) / max(job.work(device_map)))
        return {
            "maps tried": len(maps),
            FAILED_PLANS: failed_plans,
            SHARE_OF_LIMIT: share_of_limit,
            OVER_MAP_WORK: over_map_work,
        }

    # These two have no tensors for the harness to compare.
    def make_one_plan() -> list[Tensor]:
        job.plan(range(device_count))
        return []

    def measure_one_map() -> list[Tensor]:
        job.measured_peaks(maps[0])
        return []

    return Case(
        name,
        {OURS: make_one_plan, "measuring one map": measure_one_map},
        profile_memory=False,
        observe_ours=plan_within_each_map,
        observed_at_most={FAILED_PLANS: 0, SHARE_OF_LIMIT: 1, OVER_MAP_WORK: 1},
    )


def virtual_cases(config: Config) -> Iterator[LazyCase]:
    if missing("transformers", "accelerate"):
        return
    for job_name, make_job in _list_jobs(config).items():
        name = f"a step on {_DEVICES} devices: {job_name}"
        yield LazyCase(name, functools.partial(_compare_with_peers, name, make_job))
    if not config.quick:
        name = "plans for a Llama of 6 layers, against every map of consecutive layers"
        yield LazyCase(name, functools.partial(_compare_with_all_maps, name, config))


def print_cost_of_70b_plan() -> None:
    """Plan Llama-3-70B, and print the seconds and this process's peak memory as a line of JSON."""
    from accelerate import init_empty_weights
    from transformers import AutoModelForCausalLM, LlamaConfig

    devices = enable_virtual_devices(8)
    model_config = LlamaConfig(
        vocab_size=LLAMA3_VOCABULARY,
        hidden_size=8192,
        intermediate_size=28_672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(model_config, dtype=torch.bfloat16)
    ids = torch.randint(LLAMA3_VOCABULARY, (4, 2048))
    job = Job(_with_checkpoints(model), {"input_ids": ids, "labels": ids})
    start = time.perf_counter()
    job.plan(devices, max_memory=dict.fromkeys(devices, "96GiB"))
    seconds = time.perf_counter() - start
    print(json.dumps({PLAN_SECONDS: seconds, PROCESS_GIGABYTES: read_peak_resident_bytes() / 1e9}))


def cpu_only_cases(config: Config) -> Iterator[Result]:
    """Yield the result of one large plan. It has its own process, whose peak memory is measured."""
    name = "planning Llama-3-70B for 8 devices"
    if config.quick or not config.selects(name) or missing("transformers", "accelerate"):
        return
    program = "from families import device_maps; device_maps.print_cost_of_70b_plan()"
    benchmarks_folder = Path(__file__).resolve().parent.parent
    output = subprocess.check_output([sys.executable, "-c", program], cwd=benchmarks_folder)
    figures = json.loads(output.splitlines()[-1])
    row = Row(
        seconds=figures[PLAN_SECONDS],
        spread=0.0,
        ratio=1.0,
        observed=figures,
        observed_at_most={PLAN_SECONDS: 30, PROCESS_GIGABYTES: 2},
    )
    yield {"case": name, "rounds": 1, "contenders": {OURS: row}}
