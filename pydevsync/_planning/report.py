"""The map that a plan returns, its table, and the message for a model that does not fit."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import nn

from pydevsync._planning.record import Use

_MOST_NAMES = 6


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
    def lacking(self) -> int:
        return self.needed - self.limit


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.2f} {unit}"
        size /= 1024
    return f"{size:.2f} TiB"


def names_text(names: Sequence[str]) -> str:
    """List names, with a run of numbered ones as ``layers.0-7``."""
    runs: list[tuple[str, list[int]]] = []
    for name in names:
        prefix, dot, last = name.rpartition(".")
        if not last.isdecimal():
            runs.append((name or "the whole model", []))
        elif runs and runs[-1][0] == prefix + dot and runs[-1][1][-1:] == [int(last) - 1]:
            runs[-1][1].append(int(last))
        else:
            runs.append((prefix + dot, [int(last)]))
    texts = []
    for text, numbers in runs:
        ends = numbers if len(numbers) < 2 else [numbers[0], numbers[-1]]
        texts.append(text + "-".join(map(str, ends)))
    if len(texts) > _MOST_NAMES:
        texts[_MOST_NAMES - 2 : -1] = [f"{len(texts) - _MOST_NAMES + 1} more"]
    return ", ".join(texts)


def table(stages: Sequence[Stage]) -> str:
    """Return a line for each device. In inference the columns of training are left out."""
    total = sum(stage.operations for stage in stages)
    columns = {
        "device": [str(stage.device) for stage in stages],
        "work": [f"{stage.operations / max(total, 1):.0%}" for stage in stages],
        "peak": [size_text(stage.peak) for stage in stages],
        "limit": [size_text(stage.limit) for stage in stages],
    }
    if any(stage.accumulating_peak > stage.peak for stage in stages):
        columns["if accumulating"] = [size_text(stage.accumulating_peak) for stage in stages]
    aligned = []
    for title, cells in columns.items():
        width = max(map(len, [title, *cells]))
        aligned.append([cell.rjust(width) for cell in [title, *cells]])
    aligned.append(["layers", *(names_text(stage.layers) or "none" for stage in stages)])
    return "\n".join("  ".join(line) for line in zip(*aligned, strict=True))


class DeviceMap(dict[str, int]):
    """Maps the names of a model's parts to device indices, and prints as the plan's table.

    Indices, unlike strings, make accelerate choose the same main device in every run. A pickle or
    a copy is a plain dict, which opens without this package.
    """

    stages: Sequence[Stage] = ()

    def _is_as_planned(self) -> bool:
        planned = {name: stage.device.index for stage in self.stages for name in stage.layers}
        return bool(planned) and self == planned

    def __repr__(self) -> str:
        return table(self.stages) if self._is_as_planned() else super().__repr__()

    def __reduce__(self) -> tuple[type, tuple[dict[str, int]]]:
        return dict, (dict(self),)


def _remedies(model: nn.Module, stage: Stage, is_one_group: bool, training: bool) -> list[str]:
    """Return the changes that would shrink what this device holds, those that free most first."""
    activations = stage.at_peak[Use.ACTIVATIONS]
    for_training = stage.at_peak[Use.GRADIENTS] + stage.at_peak[Use.OPTIMIZER]
    modules = list(model.modules())
    remedies = [(activations, "a smaller batch, or shorter sequences")]
    if training and not any(getattr(each, "gradient_checkpointing", False) for each in modules):
        remedies.append((activations, "gradient checkpoints"))
    heads = [each for each in modules if hasattr(type(each), "get_output_embeddings")]
    has_head = bool(heads) and isinstance(heads[0].get_output_embeddings(), nn.Linear)  # type: ignore[operator]
    patch = getattr(heads[0], "_pydevsync_settings", None) if has_head else None
    if training and has_head and not (patch and patch.fuse_head):
        remedies.append((activations, "patch_transformers(model, fuse_head=True), for the logits"))
    remedies.append((for_training, "fewer trainable weights, as with LoRA"))
    remedies.append((stage.at_peak[Use.OPTIMIZER], "an optimizer with less state"))
    if any(weight.element_size() > 2 for weight in model.parameters()):
        remedies.append((stage.at_peak[Use.WEIGHTS], "weights in 16 bits"))
    remedies.sort(key=lambda remedy: -remedy[0])
    texts = [text for size, text in remedies if size > stage.peak / 20]
    return texts if is_one_group else ["more devices", *texts]


def shortage(
    model: nn.Module, stages: Sequence[Stage], worst: Stage, *, is_one_group: bool, training: bool
) -> str:
    """Return the message that says by how much the best map misses, and what would help."""
    lacking = worst.lacking
    uses = [f"{use.value} {size_text(size)}" for use, size in worst.at_peak.items() if size]
    lines = [
        f"plan_device_map: no map fits. The nearest lacks {size_text(lacking)} ({lacking:,} bytes) "
        f"on {worst.device}, with a margin of {size_text(worst.needed - worst.peak)}:",
        "",
        table(stages),
        "",
        f"At its peak {worst.device} holds: {', '.join(uses)}.",
    ]
    if is_one_group:
        lines.append(
            "More devices would not help, since its layers must stay together: they are one block, "
            "share a weight, or give operands to one operation without a move."
        )
    lines.append("What would help:")
    lines.append(f"  - {size_text(lacking)} more on each device")
    lines += [f"  - {remedy}" for remedy in _remedies(model, worst, is_one_group, training)]
    return "\n".join(lines)
