"""Repairs calls of torch.distributed that can only fail on this machine."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pydevsync import _torch_private
from pydevsync._align.missing import devices, log
from pydevsync._errors import DeviceWarning
from pydevsync._integrations import ddp_lifetime, default_group, nccl_rules, sync_batch_norm
from pydevsync._patches import Handler, Patch, replaced, wrapped

Arguments = dict[str, Any]
# It changes the arguments of a call, and returns what the user is to be warned of, if anything.
Repair = Callable[[Arguments], str | None]


def _repair_wrapper(arguments: Arguments) -> str | None:
    module = arguments["module"]
    if not isinstance(module, torch.nn.Module):
        return None
    parameters = _torch_private.parameters_for_ddp(module)
    ddp_lifetime.release_earlier_wrappers(parameters)
    model_devices = {parameter.device for parameter in parameters}
    has_group = arguments.get("process_group") or arguments.get("device_mesh")
    if model_devices and not has_group and not dist.is_initialized():
        default_group.start({device.type for device in model_devices})
    names = sorted(map(str, model_devices))
    if len(names) <= 1 and names != ["cpu"]:
        _wrap_device_ids(arguments)
        return None
    if not (arguments.get("device_ids") or arguments.get("output_device")):
        return None
    arguments.update(device_ids=None, output_device=None)
    log.record("DistributedDataParallel's device_ids cannot apply to this model; ignoring them")
    return (
        f"DistributedDataParallel's device_ids and output_device were dropped, because they cannot "
        f"apply to a model on {' and '.join(names)}."
    )


def _wrap_device_ids(arguments: Arguments) -> None:
    if arguments.get("device_ids"):
        arguments["device_ids"] = [devices.existing(device) for device in arguments["device_ids"]]
    if arguments.get("output_device") is not None:
        arguments["output_device"] = devices.existing(arguments["output_device"])


def _why_no_nccl(backend: object) -> str | None:
    """Return why a group that would use NCCL cannot, or None."""
    if backend is None:
        # A new group takes the default group's back end, and the default group the accelerator's.
        accelerator = torch.accelerator.current_accelerator()
        if dist.is_initialized() or accelerator is None or accelerator.type != "cuda":
            return None
    elif "nccl" not in str(backend).lower():
        return None
    if not devices.has_cuda():
        return "NCCL needs a GPU and there is none"
    if not dist.is_nccl_available():
        return "this build of torch has no NCCL"
    return None


def _repair_group(rules: contextlib.ExitStack, arguments: Arguments) -> str | None:
    reason = _why_no_nccl(arguments.get("backend"))
    if reason is None:
        stand_in = devices.stand_in(arguments.get("device_id"))
        if stand_in is not None:
            arguments["device_id"] = None if stand_in.type == "cpu" else stand_in
        return None
    arguments["backend"] = "gloo"
    for name in ("device_id", "pg_options"):
        if name in arguments:
            arguments[name] = None
    rules.close()
    for patch in nccl_rules.patches("cuda" if devices.has_cuda() else "cpu"):
        rules.enter_context(patch)
    log.record("NCCL is missing; using gloo")
    return f"the process group uses gloo, because {reason}."


def _repair_barrier(arguments: Arguments) -> None:
    if isinstance(arguments.get("device_ids"), list):
        if devices.has_accelerator():
            indices = map(devices.existing, arguments["device_ids"])
            arguments["device_ids"] = [getattr(index, "index", index) for index in indices]
        else:
            arguments["device_ids"] = None


def _handler(repair: Repair, warned: set[str]) -> Handler:
    def handler(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        change = repair(bound.arguments)
        if change is not None and change not in warned:
            warned.add(change)
            warnings.warn(f"pydevsync: {change}", DeviceWarning, stacklevel=3)
        return function(*bound.args, **bound.kwargs)

    return handler


def _accept_sync_batch_norm(check: Callable[..., None], wrapper: Any, module: object) -> None:
    if wrapper.device_type != "cpu":
        check(wrapper, module)


def patches() -> Iterator[Patch]:
    """Yield the patches. Each must be entered before the next is asked for."""
    if not dist.is_available():
        return
    warned: set[str] = set()
    yield wrapped(DistributedDataParallel, "__init__", _handler(_repair_wrapper, warned))
    if _torch_private.supports(_torch_private.Feature.DDP_LIFETIME):
        yield ddp_lifetime.patch()
    # It stays empty unless gloo comes to stand in for NCCL.
    rules = contextlib.ExitStack()
    yield contextlib.closing(rules)
    repairs: dict[str, Repair] = {
        "init_process_group": functools.partial(_repair_group, rules),
        "new_group": functools.partial(_repair_group, rules),
        "barrier": _repair_barrier,
    }
    for name, repair in repairs.items():
        yield wrapped(dist, name, _handler(repair, warned))
        yield replaced(dist.distributed_c10d, name, getattr(dist, name))
    check = _torch_private.SYNC_BATCH_NORM_CHECK
    if _torch_private.supports(_torch_private.Feature.SYNC_BATCH_NORM):
        yield wrapped(DistributedDataParallel, check, _accept_sync_batch_norm)
    yield wrapped(torch.nn.SyncBatchNorm, "forward", sync_batch_norm.forward)
