"""Planned device maps beside ``device_map="auto"``: their peaks, their balance, and planning time.

Peaks are measured on virtual devices, over the second of two whole steps with AdamW.
"""

import contextlib
import copy
import dataclasses
import functools
import gc
import itertools
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from case import OURS, Case, Config, LazyCase, Work
from torch import nn

import pydevsync
from families import missing
from pydevsync._devices import accelerators
from pydevsync.testing import timeline

AUTO = 'device_map="auto"'
ERROR = "% largest error of a predicted peak"
OVER_LIMIT = "x the tightest limit that is accepted"
MISSED = "maps missed, of those with 5% to spare"
EXCESS_WORK = "x the least work of a busiest device"
SECONDS, GIGABYTES = "seconds for a plan", "GB for the whole process"

DeviceMap = dict[str, int]


@contextlib.contextmanager
def _garbage_kept() -> Iterator[None]:
    """Keep earlier models, which their hooks hold in cycles, from leaving during a measurement."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@dataclasses.dataclass
class Job:
    """A model on the CPU, and the way in which it is run."""

    model: nn.Module
    batch: dict[str, Any]
    training: bool = True
    autocast: bool = False

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(accelerators()[0].type, torch.bfloat16, enabled=self.autocast)

    def plan(self, devices: Sequence[Any] | None, **options: Any) -> Any:
        element_size = max(weight.element_size() for weight in self.model.parameters())
        with self._precision():
            return pydevsync.plan_device_map(
                self.model,
                self.batch,
                devices,
                optimizer_bytes=2 * element_size,
                training=self.training,
                **options,
            )

    def step_under(self, device_map: DeviceMap, batches: int = 1) -> Work:
        """Dispatch a copy of the model, and return its step, which accumulates some batches."""
        from accelerate import dispatch_model

        skip_keys = getattr(self.model, "_skip_keys_device_placement", None)
        model = copy.deepcopy(self.model)
        # accelerate knows a tied weight by its old address, which a virtual device could reuse.
        old_weights = model.state_dict()
        dispatch_model(model, device_map, skip_keys=skip_keys)
        del old_weights
        model.train(self.training)
        batch = pydevsync.migrate(self.batch, next(iter(device_map.values())))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0)

        def step() -> torch.Tensor:
            for _ in range(batches):
                with self._precision(), torch.set_grad_enabled(self.training):
                    loss = model(**batch)["loss"]
                if self.training:
                    loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    @_garbage_kept()
    def measured_peaks(self, device_map: DeviceMap, batches: int = 1) -> dict[int, int]:
        """Return the peak of each device in the map, in the second step."""
        indices = set(device_map.values())
        before = {index: torch.accelerator.memory_allocated(index) for index in indices}
        step = self.step_under(device_map, batches)
        step()
        for index in indices:
            torch.accelerator.reset_peak_memory_stats(index)
        step()
        peaks = {index: torch.accelerator.max_memory_allocated(index) for index in indices}
        return {index: peaks[index] - before[index] for index in indices}

    def work(self, device_map: DeviceMap) -> list[float]:
        """Return the time that each device spends on products."""
        step = self.step_under(device_map)
        with timeline() as result:
            step()
        return list(result.busy.values())


def contiguous_maps(runs: Sequence[Sequence[str]], count: int) -> Iterator[DeviceMap]:
    """Yield each way to give the runs of names, in order, to all of ``count`` devices."""
    for cuts in itertools.combinations(range(1, len(runs)), count - 1):
        yield {
            name: sum(cut <= position for cut in cuts)
            for position, run in enumerate(runs)
            for name in run
        }


def _auto_map(model: Any, count: int, size: int) -> DeviceMap:
    """Return transformers' own map. Its look at the free memory knows no virtual devices."""
    from unittest import mock

    from transformers.integrations import accelerate

    with mock.patch.object(accelerate, "get_max_memory", dict):
        sizes = dict.fromkeys(range(count), size)
        return dict(accelerate._get_device_map(model, "auto", sizes, None))


def _decoder(config: Config, name: str = "Llama", layers: int = 12, **changes: Any) -> Any:
    import transformers

    width = 16 if config.quick else 128
    shape = getattr(transformers, f"{name}Config")(
        vocab_size=32 * width,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=3 if config.quick else layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
        **changes,
    )
    torch.manual_seed(0)
    return getattr(transformers, f"{name}ForCausalLM")(shape)


def _text(config: Config) -> dict[str, torch.Tensor]:
    ids = torch.randint(3, 500, (2, 8) if config.quick else (4, 128))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def _checkpointed(model: Any) -> Any:
    model.gradient_checkpointing_enable()
    return model


def _with_lora(model: Any) -> Any:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


def _t5() -> Any:
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 4096, "d_model": 128, "d_kv": 16, "d_ff": 384}
    return T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0))


def _vit_job() -> Job:
    from transformers import ViTConfig, ViTForImageClassification

    shape = ViTConfig(hidden_size=96, intermediate_size=384, image_size=64, patch_size=8)
    batch = {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(2, (8,))}
    return Job(ViTForImageClassification(shape), batch)


def _jobs(config: Config) -> dict[str, Callable[[], Job]]:
    llama = functools.partial(_decoder, config)
    text = _text(config)
    jobs = {"Llama": lambda: Job(llama(), text)}
    if config.quick:
        return jobs
    fused = functools.partial(pydevsync.patch_transformers, fuse_head=True)
    jobs |= {
        "Llama, inference": lambda: Job(llama(), text, training=False),
        "Llama, autocast": lambda: Job(llama(), text, autocast=True),
        "Llama, checkpoints": lambda: Job(_checkpointed(llama()), text),
        "Llama, checkpoints and a fused head": lambda: Job(fused(_checkpointed(llama())), text),
        "Qwen2, tied head": lambda: Job(llama("Qwen2", tie_word_embeddings=True), text),
        "Mixtral": lambda: Job(llama("Mixtral", layers=8, experts_implementation="eager"), text),
        "T5": lambda: Job(_t5(), text),
        "ViT": _vit_job,
    }
    if not missing("peft"):
        jobs["Llama, LoRA"] = lambda: Job(_with_lora(llama()), text)
    return jobs


def _beside_auto(name: str, make_job: Callable[[], Job]) -> Case:
    job = make_job()
    plan = job.plan(range(4))
    maps = {OURS: plan, AUTO: _auto_map(job.model, 4, 16 << 30)}
    steps = {contender: job.step_under(device_map) for contender, device_map in maps.items()}

    def observe(step: Work) -> dict[str, float]:
        device_map = plan if step is steps[OURS] else maps[AUTO]
        peaks = job.measured_peaks(device_map)
        work = job.work(device_map)
        figures = {
            "MB on the fullest device": max(peaks.values()) / 1e6,
            "devices that a pipeline could keep busy": sum(work) / max(work),
        }
        if device_map is plan:
            pairs = [(each, peaks[each.device.index]) for each in plan.stages if each.layers]
            figures[ERROR] = 100 * max(abs(stage.peak / peak - 1) for stage, peak in pairs)
            figures[OVER_LIMIT] = max(peak / stage.needed for stage, peak in pairs)
        return figures

    return Case(
        name,
        dict(steps),
        tolerance=1e-2,
        profile_memory=False,
        observe=observe,
        observed_at_most={ERROR: 10, OVER_LIMIT: 1},
    )


def _against_all_maps(config: Config) -> Case:
    """Take each contiguous map's own peaks and 5% as the limits, and plan within those."""
    job = Job(_decoder(config, layers=6), _text(config))
    layers = [[f"model.layers.{index}"] for index in range(len(job.model.model.layers))]
    runs = [["model.embed_tokens", "model.rotary_emb"], *layers, ["model.norm"], ["lm_head"]]
    maps = list(contiguous_maps(runs, 3))

    def observe(work: Work) -> dict[str, float]:
        if work is one_map:
            return {}
        missed = 0
        over_limit = excess_work = 0.0
        for device_map in maps:
            peaks = job.measured_peaks(device_map)
            limits = {index: int(1.05 * peak) for index, peak in peaks.items()}
            try:
                plan = job.plan(None, max_memory=limits)
            except torch.OutOfMemoryError:
                missed += 1
                continue
            shares = [peak / limits[index] for index, peak in job.measured_peaks(plan).items()]
            over_limit = max(over_limit, *shares)
            excess_work = max(excess_work, max(job.work(plan)) / max(job.work(device_map)))
        return {MISSED: missed, OVER_LIMIT: over_limit, EXCESS_WORK: excess_work}

    def planning() -> list[torch.Tensor]:
        job.plan(range(3))
        return []

    def one_map() -> list[torch.Tensor]:
        job.measured_peaks(maps[0])
        return []

    return Case(
        "",
        {OURS: planning, "trying one map": one_map},
        profile_memory=False,
        observe=observe,
        observed_at_most={MISSED: 0, OVER_LIMIT: 1, EXCESS_WORK: 1},
    )


def virtual_cases(config: Config) -> Iterator[LazyCase]:
    if missing("transformers") or missing("accelerate"):
        return
    for name, make_job in _jobs(config).items():
        title = f"a step on 4 devices: {name}"
        yield LazyCase(title, functools.partial(_beside_auto, title, make_job))
    if not config.quick:
        yield LazyCase("a plan against all contiguous maps", lambda: _against_all_maps(config))


def plan_70b() -> None:
    """Print the seconds of a plan for Llama-3-70B, and then the peak bytes of this process."""
    from accelerate import init_empty_weights
    from transformers import AutoModelForCausalLM, LlamaConfig

    devices = pydevsync.testing.enable_virtual_devices(8)
    shape = LlamaConfig(
        vocab_size=128_256,
        hidden_size=8192,
        intermediate_size=28_672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
    ids = torch.randint(128_256, (4, 2048))
    job = Job(_checkpointed(model), {"input_ids": ids, "labels": ids})
    start = time.perf_counter()
    job.plan(devices, max_memory=dict.fromkeys(devices, "96GiB"))
    print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def cpu_only_cases(config: Config) -> Iterator[dict[str, Any]]:
    name = "planning Llama-3-70B for 8 devices"
    if config.quick or not config.selects(name) or missing("transformers") or missing("accelerate"):
        return
    program = "from families import device_maps; device_maps.plan_70b()"
    folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, stdout=subprocess.PIPE, check=True
    )
    seconds, peak = map(float, done.stdout.split()[-2:])
    row = {
        "seconds": seconds,
        "spread": 0.0,
        "ratio": 1.0,
        "observed": {SECONDS: seconds, GIGABYTES: peak / 1e9},
        "observed_at_most": {SECONDS: 30, GIGABYTES: 2},
    }
    yield {"case": name, "rounds": 1, "contenders": {OURS: row}}
