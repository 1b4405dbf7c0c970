"""Repairs calls of torch.distributed that can only fail on this machine."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from pydevsync import _torch_private
from pydevsync._align.missing import devices, log
from pydevsync._errors import DeviceWarning
from pydevsync._integrations import ddp_lifetime, default_group, nccl_rules, sync_batch_norm
from pydevsync._patches import Change, Handler, Patch, applied, lasting_stack, replaced

Arguments = dict[str, Any]
# It changes the arguments of a call, and returns what the user is to be warned of, if anything.
Repair = Callable[[Arguments], str | None]

_warned: set[str] = set()
# It stays empty unless gloo comes to stand in for NCCL.
_nccl_rules = lasting_stack()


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


def _repair_group(arguments: Arguments) -> str | None:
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
    _nccl_rules.close()
    _nccl_rules.enter_context(applied(nccl_rules.patches("cuda" if devices.has_cuda() else "cpu")))
    log.record("NCCL is missing; using gloo")
    return f"the process group uses gloo, because {reason}."


def _repair_barrier(arguments: Arguments) -> None:
    if isinstance(arguments.get("device_ids"), list):
        if devices.has_accelerator():
            indices = map(devices.existing, arguments["device_ids"])
            arguments["device_ids"] = [getattr(index, "index", index) for index in indices]
        else:
            arguments["device_ids"] = None


def _handler(repair: Repair) -> Handler:
    def handler(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        change = repair(bound.arguments)
        if change is not None and change not in _warned:
            _warned.add(change)
            warnings.warn(f"pydevsync: {change}", DeviceWarning, stacklevel=3)
        return function(*bound.args, **bound.kwargs)

    return handler


def _accept_sync_batch_norm(check: Callable[..., None], wrapper: Any, module: object) -> None:
    if wrapper.device_type != "cpu":
        check(wrapper, module)


def _same_as_public(owner: object, name: str, package: object) -> Change:
    return replaced(owner, name, getattr(package, name))


_WRAPPER = "torch.nn.parallel:DistributedDataParallel"
_patch = functools.partial(Patch, only_if=dist.is_available)


def _function_patches(name: str, repair: Repair, *, reason: str) -> tuple[Patch, Patch]:
    """Return the patches of a function under both its names, which must stay one object."""
    patch = functools.partial(_patch, name=name, reason=reason, feature=f"the repair of {name}")
    return (
        patch(owner="torch.distributed", value=_handler(repair)),
        patch(owner="torch.distributed.distributed_c10d", value=dist, method=_same_as_public),
    )


_GROUP_REASON = "gloo stands in where NCCL cannot run."
PATCHES = (
    _patch(
        owner=_WRAPPER,
        name="__init__",
        reason="It starts a missing process group, and drops `device_ids` that cannot apply.",
        feature="the repair of DDP's arguments",
        value=_handler(_repair_wrapper),
    ),
    ddp_lifetime.PATCH,
    *_function_patches("init_process_group", _repair_group, reason=_GROUP_REASON),
    *_function_patches("new_group", _repair_group, reason=_GROUP_REASON),
    *_function_patches("barrier", _repair_barrier, reason="`device_ids` may name missing devices."),
    _patch(
        owner=_WRAPPER,
        name="_passing_sync_batchnorm_handle",
        reason="DDP accepts `SyncBatchNorm` on the CPU.",
        feature="SyncBatchNorm on the CPU",
        value=_accept_sync_batch_norm,
    ),
    _patch(
        owner="torch.nn:SyncBatchNorm",
        name="forward",
        reason="torch has no kernels for it on the CPU.",
        feature="SyncBatchNorm on the CPU",
        value=sync_batch_norm.forward,
    ),
)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Repair torch.distributed, in the whole process, for the block."""
    _warned.clear()
    with applied(PATCHES), contextlib.closing(_nccl_rules):
        yield
