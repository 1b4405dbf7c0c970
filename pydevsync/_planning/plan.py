"""``plan_device_map``."""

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
from pydevsync._planning.loads import Loads, Share
from pydevsync._planning.parts import Part, parts_of
from pydevsync._planning.record import ROOT
from pydevsync._planning.report import DeviceMap, Stage, shortage
from pydevsync._planning.search import Search
from pydevsync._planning.step import record_step

Limits = dict[torch.device, int]


def _main_device(devices: list[torch.device]) -> torch.device:
    """Return the device to which accelerate sends the arguments: the first in a set of indices."""
    index = next(iter({device.index for device in devices} - {"cpu", "disk"}))
    return torch.device(devices[0].type, index)


def _shares(
    loads: Loads, groups: list[Group], limits: Limits
) -> tuple[dict[torch.device, Share], bool]:
    """Return the shares of the devices that get any, and whether they fit.

    If the main device gets none, accelerate chooses another, so the search is repeated.
    """
    devices = list(limits)
    while True:
        main = _main_device(devices)
        if ROOT in groups[0].places:
            devices.sort(key=lambda device: device != main)
        search = Search(loads, [limits[device] for device in devices], devices.index(main))
        fitting = search.most_even()
        shares = zip(devices, fitting or search.nearest_to_fitting(), strict=True)
        used = {device: share for device, share in shares if share.start < share.stop}
        if len(used) == len(devices) or _main_device(list(used)) == main:
            return used, fitting is not None
        devices = list(used)


def _stage(
    device: torch.device, share: Share, limit: int, loads: Loads, groups: list[Group]
) -> Stage:
    held = groups[share.start : share.stop]
    # A part that runs later than the first of its group, as a tied head does, is listed later too.
    ranked = sorted((rank, part.name) for group in held for rank, part in group.parts.items())
    return Stage(
        device,
        layers=tuple(name for _, name in ranked),
        operations=loads.operations(share),
        peak=loads.peak(share),
        needed=loads.needed(share),
        accumulating_peak=loads.accumulating_peak(share),
        limit=limit,
        at_peak=loads.bytes_at_peak(share),
    )


def _warn_of_unmoved_tensors(parts: list[Part], stages: list[Stage]) -> None:
    """``dispatch_model`` moves whole modules and the outermost one's own tensors, and no others."""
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
    call = arguments.call_arguments(example)
    arguments.check_options(optimizer_bytes, training)
    limits = arguments.device_limits(devices, max_memory, model)
    parts = parts_of(model)
    take_step = functools.partial(
        record_step,
        model,
        parts,
        call,
        next(iter(limits)),
        training=training,
        optimizer_bytes=optimizer_bytes,
    )
    try:
        record = take_step()
        # Sizes that depend on the weights, as an expert's share of the tokens does, may vary.
        lopsided = take_step(is_lopsided=True) if record.has_guesses else None
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise RuntimeError(
            f"plan_device_map: a step of the model on the example failed with "
            f"{type(error).__name__}: {reason}. The model is unchanged."
        ) from error

    groups = groups_of(record, parts)
    worst_case = None if lopsided is None else Loads(lopsided, groups)
    loads = Loads(record, groups, worst_case)
    used, fits = _shares(loads, groups, limits)
    shares = used | {device: Share(0, 0) for device in limits if device not in used}
    stages = [
        _stage(device, share, limits[device], loads, groups) for device, share in shares.items()
    ]
    if not fits:
        worst = max(stages, key=lambda stage: stage.lacking)
        is_one_group = shares[worst.device].stop - shares[worst.device].start == 1
        message = shortage(model, stages, worst, is_one_group=is_one_group, training=training)
        raise torch.OutOfMemoryError(message)
    _warn_of_unmoved_tensors(parts, stages)
    device_map = DeviceMap({name: stage.device.index for stage in stages for name in stage.layers})
    device_map.stages = stages
    return device_map
