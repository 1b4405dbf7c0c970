"""The map that a plan returns, its table, and the message for a model that does not fit."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from pydevsync._planning.record import Use

_MAX_NAMES = 6
# A remedy is named only if what it shrinks is more than this fraction of the peak.
_SMALLEST_FRACTION_WORTH_A_REMEDY = 1 / 20


@dataclasses.dataclass(frozen=True)
class Stage:
    """What a plan gives to one device. Sizes are in bytes.

    Attributes:
        operations: The floating-point operations of its products in one step.
        needed: The peak and its margin.
        accumulating_peak: The peak of a step that starts with gradients from an earlier one.
        at_peak: What the memory is used for at the peak.
    """

    device: torch.device
    layers: tuple[str, ...]
    operations: int
    peak: int
    needed: int
    accumulating_peak: int
    limit: int
    at_peak: dict[Use, int]

    @property
    def shortfall(self) -> int:
        """The bytes that the device lacks, which are at most 0 if the stage fits."""
        return self.needed - self.limit


def _format_size(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if size < 1024:
            return f"{size:.2f} {unit}"
    return f"{size / 1024:.2f} TiB"


@dataclasses.dataclass
class _NameRun:
    """Names that differ only in consecutive numbers at their end, or one name without a number."""

    prefix: str
    numbers: list[int]

    def is_continued_by(self, prefix: str, number: int) -> bool:
        return prefix == self.prefix and bool(self.numbers) and number == self.numbers[-1] + 1

    def __str__(self) -> str:
        if not self.numbers:
            return self.prefix
        if len(self.numbers) == 1:
            return f"{self.prefix}{self.numbers[0]}"
        return f"{self.prefix}{self.numbers[0]}-{self.numbers[-1]}"


def _format_names(names: Sequence[str]) -> str:
    """List names, with a run of numbered ones as ``layers.0-7``. Of many, only the ends."""
    runs: list[_NameRun] = []
    for name in names:
        parent, dot, last = name.rpartition(".")
        prefix = parent + dot
        if not last.isdecimal():
            runs.append(_NameRun(name or "the whole model", numbers=[]))
        elif runs and runs[-1].is_continued_by(prefix, int(last)):
            runs[-1].numbers.append(int(last))
        else:
            runs.append(_NameRun(prefix, numbers=[int(last)]))
    texts = [str(run) for run in runs]
    if len(texts) > _MAX_NAMES:
        first_texts = texts[: _MAX_NAMES - 2]
        left_out = len(texts) - len(first_texts) - 1
        texts = [*first_texts, f"{left_out} more", texts[-1]]
    return ", ".join(texts)


def _format_table(stages: Sequence[Stage]) -> str:
    """Return a line for each device. In inference the columns of training are left out."""
    total = sum(stage.operations for stage in stages)
    columns = {
        "device": [str(stage.device) for stage in stages],
        "work": [f"{stage.operations / max(total, 1):.0%}" for stage in stages],
        "peak": [_format_size(stage.peak) for stage in stages],
        "limit": [_format_size(stage.limit) for stage in stages],
    }
    if any(stage.accumulating_peak > stage.peak for stage in stages):
        columns["if accumulating"] = [_format_size(stage.accumulating_peak) for stage in stages]
    aligned = []
    for title, cells in columns.items():
        width = max(map(len, [title, *cells]))
        aligned.append([cell.rjust(width) for cell in [title, *cells]])
    aligned.append(["layers", *(_format_names(stage.layers) or "none" for stage in stages)])
    return "\n".join("  ".join(line) for line in zip(*aligned, strict=True))


def indices_by_name(stages: Sequence[Stage]) -> dict[str, int]:
    return {name: stage.device.index for stage in stages for name in stage.layers}


class DeviceMap(dict[str, int]):
    """Maps the names of a model's parts to device indices, and prints as the plan's table.

    Indices, unlike strings, make accelerate choose the same main device in every run. A pickle or
    a copy is a plain dict, which opens without this package.
    """

    stages: Sequence[Stage] = ()

    def _is_as_planned(self) -> bool:
        """Return whether the table is still true, which it is not once the user has edited this."""
        planned = indices_by_name(self.stages)
        return bool(planned) and self == planned

    def __repr__(self) -> str:
        return _format_table(self.stages) if self._is_as_planned() else super().__repr__()

    def __reduce__(self) -> tuple[type, tuple[dict[str, int]]]:
        return dict, (dict(self),)


class _Remedy(NamedTuple):
    """A change to the step, and the bytes at the peak that it would shrink."""

    size: int
    text: str


def _has_unfused_head(model: nn.Module) -> bool:
    """Return whether the model holds a language model of transformers that builds its logits."""
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            settings = getattr(module, "_pydevsync_settings", None)
            is_fused = settings is not None and settings.fuse_head
            return isinstance(head, nn.Linear) and not is_fused
    return False


def _remedies(model: nn.Module, stage: Stage, *, training: bool) -> list[str]:
    """Return the changes that would shrink what this device holds, those that free most first."""
    activations = stage.at_peak[Use.ACTIVATIONS]
    optimizer = stage.at_peak[Use.OPTIMIZER]
    gradients = stage.at_peak[Use.GRADIENTS]
    has_checkpoints = any(
        getattr(module, "gradient_checkpointing", False) for module in model.modules()
    )
    remedies = [_Remedy(activations, "a smaller batch, or shorter sequences")]
    if training and not has_checkpoints:
        remedies.append(_Remedy(activations, "gradient checkpoints"))
    if training and _has_unfused_head(model):
        remedies.append(
            _Remedy(activations, "patch_transformers(model, fuse_head=True), for the logits")
        )
    remedies.append(_Remedy(gradients + optimizer, "fewer trainable weights, as with LoRA"))
    remedies.append(_Remedy(optimizer, "an optimizer with less state"))
    if any(weight.element_size() > 2 for weight in model.parameters()):
        remedies.append(_Remedy(stage.at_peak[Use.WEIGHTS], "weights in 16 bits"))
    remedies.sort(key=lambda remedy: remedy.size, reverse=True)
    smallest_size = stage.peak * _SMALLEST_FRACTION_WORTH_A_REMEDY
    return [remedy.text for remedy in remedies if remedy.size > smallest_size]


def describe_shortage(
    model: nn.Module, stages: Sequence[Stage], worst: Stage, *, is_one_group: bool, training: bool
) -> str:
    """Return the message that says by how much the best map misses, and what would help.

    Args:
        worst: The stage that lacks most.
        is_one_group: Whether its layers cannot be cut any further.
    """
    shortfall = worst.shortfall
    margin = worst.needed - worst.peak
    uses = [f"{use.value} {_format_size(size)}" for use, size in worst.at_peak.items() if size]
    lines = [
        f"plan_device_map: no map fits. The nearest lacks {_format_size(shortfall)} "
        f"({shortfall:,} bytes) on {worst.device}, with a margin of {_format_size(margin)}:",
        "",
        _format_table(stages),
        "",
        f"At its peak {worst.device} holds: {', '.join(uses)}.",
    ]
    if is_one_group:
        lines.append(
            "More devices would not help, since its layers must stay together: they are one block, "
            "share a weight, or give operands to one operation without a move."
        )
    lines.append("What would help:")
    lines.append(f"  - {_format_size(shortfall)} more on each device")
    if not is_one_group:
        lines.append("  - more devices")
    lines += [f"  - {remedy}" for remedy in _remedies(model, worst, training=training)]
    return "\n".join(lines)
