"""``plan_device_map``, which records a step, searches for the best cut and builds the map."""

import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync._devices import DeviceLike
from pydevsync._errors import DeviceWarning
from pydevsync._planning import arguments
from pydevsync._planning.groups import Group, groups_of
from pydevsync._planning.parts import Part, parts_of
from pydevsync._planning.record import ROOT_MODULE
from pydevsync._planning.report import DeviceMap, Stage, describe_shortage, indices_by_name
from pydevsync._planning.search import Search
from pydevsync._planning.segments import Segment, SegmentCosts
from pydevsync._planning.step import record_step

_EMPTY_SEGMENT = Segment(0, 0)


def _main_device(devices: list[torch.device]) -> torch.device:
    """Return the device to which accelerate sends the arguments: the first in a set of indices."""
    # This is accelerate's own expression, since the order of a set depends on how it was made.
    index = next(iter({device.index for device in devices} - {"cpu", "disk"}))
    return torch.device(devices[0].type, index)


def _assign_segments(
    costs: SegmentCosts, groups: list[Group], limits: dict[torch.device, int]
) -> tuple[dict[torch.device, Segment], bool]:
    """Return the segments of the devices that get any, and whether they fit.

    If the main device gets none, accelerate chooses another, so the search is repeated.
    """
    devices = list(limits)
    while True:
        main_device = _main_device(devices)
        if ROOT_MODULE in groups[0].owners:
            # The first group must then be on the main device.
            devices.remove(main_device)
            devices.insert(0, main_device)
        search = Search(
            costs, [limits[device] for device in devices], root_stage=devices.index(main_device)
        )
        segments = search.most_even()
        fits = segments is not None
        if segments is None:
            segments = search.nearest_to_fitting()
        assigned = {
            device: segment
            for device, segment in zip(devices, segments, strict=True)
            if len(segment.groups) > 0
        }
        if len(assigned) == len(devices) or _main_device(list(assigned)) == main_device:
            return assigned, fits
        devices = list(assigned)


def _layer_names(segment: Segment, groups: list[Group]) -> tuple[str, ...]:
    """Return the names in the order of the step, so a tied head is not listed with its group."""
    parts: dict[int, Part] = {}
    for index in segment.groups:
        parts |= groups[index].parts_by_position
    return tuple(parts[position].name for position in sorted(parts))


def _make_stage(
    device: torch.device, segment: Segment, *, limit: int, costs: SegmentCosts, groups: list[Group]
) -> Stage:
    return Stage(
        device,
        layers=_layer_names(segment, groups),
        operations=costs.operations(segment),
        peak=costs.peak(segment),
        needed=costs.needed(segment),
        accumulating_peak=costs.accumulating_peak(segment),
        limit=limit,
        at_peak=costs.bytes_at_peak(segment),
    )


def _warn_of_unmoved_tensors(parts: list[Part], stages: list[Stage]) -> None:
    """Warn of tensors that are parts of their own, and that ``dispatch_model`` would not move.

    It moves whole modules and the outermost one's own tensors, and no others.
    """
    devices = {name: stage.device for stage in stages for name in stage.layers}
    is_meta = any(tensor.is_meta for part in parts for tensor in part.tensors())
    if is_meta or len(set(devices.values())) == 1:
        return
    unmoved = []
    for part in parts:
        is_inner_tensor = isinstance(part.value, Tensor) and "." in part.name
        if is_inner_tensor and part.value.device != devices[part.name]:
            unmoved.append(f"{part.name} to {devices[part.name]}")
    if unmoved:
        warnings.warn(
            "plan_device_map: dispatch_model does not move a tensor whose own module is split. "
            f"Before you call it, move {', '.join(unmoved)}. from_pretrained does that itself.",
            DeviceWarning,
            stacklevel=3,
        )


def plan_device_map(
    model: nn.Module,
    example: Mapping[str, Any] | tuple[Any, ...],
    devices: Iterable[DeviceLike] | None = None,
    *,
    max_memory: Mapping[Any, int | str] | None = None,
    optimizer_bytes: float = 8,
    training: bool = True,
) -> dict[str, int]:
    """Return a device map in which a whole step fits, and the devices have even shares of the work.

    ``from_pretrained`` and ``dispatch_model`` accept it, and it prints as a table of each device's
    layers, work and expected peak. The model runs once on tensors without memory, so it may be on
    the meta device, and it does not change. Set it up as it will be trained, with its frozen
    weights, checkpoints and fused head, and call this under autocast if the step will be.

    Args:
        example: The largest batch, as a dict of keywords or a tuple of arguments. With labels in
            it, the loss is counted too.
        devices: The accelerators, in the order of their layers. By default they are those in
            ``max_memory``, or else all.
        max_memory: By device or index, the bytes that it may hold, or a string such as "24GiB".
            The default is what is free, and what the model holds there already.
        optimizer_bytes: The optimizer's state for each trainable element.
        training: False plans a forward pass without gradients.

    Raises:
        torch.OutOfMemoryError: No map fits. The message says by how much, and what would help.
        RuntimeError: The model cannot run on the example without memory.
        ValueError, TypeError: An argument is wrong.
    """
    arguments.check_model(model)
    inputs = arguments.model_inputs(example)
    arguments.check_options(optimizer_bytes, training)
    limits = arguments.device_limits(devices, max_memory, model)
    parts = parts_of(model)
    take_step = functools.partial(
        record_step,
        model,
        parts,
        inputs,
        device=next(iter(limits)),
        training=training,
        optimizer_bytes=optimizer_bytes,
    )
    try:
        record = take_step()
        # Sizes that depend on the weights, as an expert's share of the tokens does, may vary.
        worst_record = take_step(guess_equal_rows=True) if record.has_guesses else None
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise RuntimeError(
            f"plan_device_map: a step of the model on the example failed with "
            f"{type(error).__name__}: {reason}. The model is unchanged."
        ) from error

    groups = groups_of(record, parts)
    worst_case = None if worst_record is None else SegmentCosts(worst_record, groups)
    costs = SegmentCosts(record, groups, worst_case)
    segments, fits = _assign_segments(costs, groups, limits)
    for device in limits:
        segments.setdefault(device, _EMPTY_SEGMENT)
    stages = [
        _make_stage(device, segment, limit=limits[device], costs=costs, groups=groups)
        for device, segment in segments.items()
    ]
    if not fits:
        worst = max(stages, key=lambda stage: stage.shortfall)
        is_one_group = len(segments[worst.device].groups) == 1
        raise torch.OutOfMemoryError(
            describe_shortage(model, stages, worst, is_one_group=is_one_group, training=training)
        )
    _warn_of_unmoved_tensors(parts, stages)
    device_map = DeviceMap(indices_by_name(stages))
    device_map.stages = stages
    return device_map
