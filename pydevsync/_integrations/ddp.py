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
from pydevsync._patches import Handler, Patch, PatchContext, applied, lasting_stack, replaced

# The arguments that a program has passed, by the names of their parameters.
_Arguments = dict[str, Any]
# It changes them in place, and returns what the user is to be warned of, if anything.
_ArgumentRepair = Callable[[_Arguments], str | None]

_issued_warnings: set[str] = set()
# It stays empty unless gloo comes to stand in for NCCL.
_nccl_rule_patches = lasting_stack()


def _repair_ddp_init(arguments: _Arguments) -> str | None:
    """Start a process group if there is none, and make ``device_ids`` fit the model."""
    module = arguments["module"]
    if not isinstance(module, torch.nn.Module):
        return None
    parameters = _torch_private.parameters_for_ddp(module)
    ddp_lifetime.release_earlier_wrappers(parameters)
    model_devices = {parameter.device for parameter in parameters}
    has_group = arguments.get("process_group") or arguments.get("device_mesh")
    if model_devices and not has_group and not dist.is_initialized():
        default_group.start({device.type for device in model_devices})

    device_names = sorted(map(str, model_devices))
    takes_device_ids = len(device_names) <= 1 and device_names != ["cpu"]
    if takes_device_ids:
        _replace_missing_device_ids(arguments)
        return None
    if not (arguments.get("device_ids") or arguments.get("output_device")):
        return None
    arguments.update(device_ids=None, output_device=None)
    log.record("DistributedDataParallel's device_ids cannot apply to this model; ignoring them")
    return (
        f"DistributedDataParallel's device_ids and output_device were dropped, because they cannot "
        f"apply to a model on {' and '.join(device_names)}."
    )


def _replace_missing_device_ids(arguments: _Arguments) -> None:
    if arguments.get("device_ids"):
        arguments["device_ids"] = list(map(devices.replace_if_missing, arguments["device_ids"]))
    if arguments.get("output_device") is not None:
        arguments["output_device"] = devices.replace_if_missing(arguments["output_device"])


def _would_use_nccl(backend: object) -> bool:
    if backend is not None:
        return "nccl" in str(backend).lower()
    # A new group takes the default group's back end, and the default group the accelerator's.
    accelerator = torch.accelerator.current_accelerator()
    return not dist.is_initialized() and accelerator is not None and accelerator.type == "cuda"


def _why_nccl_cannot_run() -> str | None:
    """Return why this process cannot use NCCL, or None if it can."""
    if not devices.has_cuda():
        return "NCCL needs a GPU and there is none"
    if not dist.is_nccl_available():
        return "this build of torch has no NCCL"
    return None


def _repair_group(arguments: _Arguments) -> str | None:
    """Give a new process group gloo if NCCL cannot run, and otherwise a device that exists."""
    reason = _why_nccl_cannot_run() if _would_use_nccl(arguments.get("backend")) else None
    if reason is None:
        stand_in = devices.find_stand_in(arguments.get("device_id"))
        if stand_in is not None:
            arguments["device_id"] = None if stand_in.type == "cpu" else stand_in
        return None

    arguments["backend"] = "gloo"
    for nccl_option in ("device_id", "pg_options"):
        if nccl_option in arguments:
            arguments[nccl_option] = None
    device_type = "cuda" if devices.has_cuda() else "cpu"
    _nccl_rule_patches.close()  # An earlier group may have applied them.
    _nccl_rule_patches.enter_context(applied(nccl_rules.patches(device_type)))
    log.record("NCCL is missing; using gloo")
    return f"the process group uses gloo, because {reason}."


def _repair_barrier(arguments: _Arguments) -> None:
    """Wrap ``device_ids`` round, or drop them if there is no accelerator."""
    device_ids = arguments.get("device_ids")
    if not isinstance(device_ids, list):
        return
    if devices.has_accelerator():
        # A stand-in is a torch.device, and barrier takes indices.
        existing = map(devices.replace_if_missing, device_ids)
        arguments["device_ids"] = [getattr(device, "index", device) for device in existing]
    else:
        arguments["device_ids"] = None


def _make_handler(repair: _ArgumentRepair) -> Handler:
    """Return a handler that calls a function with repaired arguments, and warns only once."""

    def handler(function: Callable[..., object], *args: object, **kwargs: object) -> object:
        bound = inspect.signature(function).bind(*args, **kwargs)
        warning = repair(bound.arguments)
        if warning is not None and warning not in _issued_warnings:
            _issued_warnings.add(warning)
            # The caller is past this function and the patch's wrapper.
            warnings.warn(f"pydevsync: {warning}", DeviceWarning, stacklevel=3)
        return function(*bound.args, **bound.kwargs)

    return handler


def _accept_sync_batch_norm_on_cpu(
    check: Callable[[DistributedDataParallel, object], None],
    wrapper: DistributedDataParallel,
    module: object,
) -> None:
    if wrapper.device_type != "cpu":
        check(wrapper, module)


def _replaced_by_namesake(owner: object, name: str, package: object) -> PatchContext:
    """Give ``owner`` the attribute that ``package`` has by now under the same name."""
    return replaced(owner, name, getattr(package, name))


_distributed_patch = functools.partial(Patch, only_if=dist.is_available)


def _function_patches(name: str, repair: _ArgumentRepair, *, reason: str) -> tuple[Patch, Patch]:
    """Return the patches of a function under both its names, which must stay one object."""
    patch = functools.partial(
        _distributed_patch, name=name, reason=reason, feature=f"the repair of {name}"
    )
    return (
        patch(owner="torch.distributed", value=_make_handler(repair)),
        patch(owner="torch.distributed.distributed_c10d", value=dist, method=_replaced_by_namesake),
    )


_DDP_CLASS = "torch.nn.parallel:DistributedDataParallel"
_GROUP_REASON = "gloo stands in where NCCL cannot run."
PATCHES = (
    _distributed_patch(
        owner=_DDP_CLASS,
        name="__init__",
        reason="Ours starts a missing process group, and drops `device_ids` that cannot apply.",
        feature="the repair of DDP's arguments",
        value=_make_handler(_repair_ddp_init),
    ),
    ddp_lifetime.PATCH,
    *_function_patches("init_process_group", _repair_group, reason=_GROUP_REASON),
    *_function_patches("new_group", _repair_group, reason=_GROUP_REASON),
    *_function_patches("barrier", _repair_barrier, reason="`device_ids` may name missing devices."),
    _distributed_patch(
        owner=_DDP_CLASS,
        name="_passing_sync_batchnorm_handle",
        reason="torch's DDP refuses `SyncBatchNorm` on the CPU.",
        feature="SyncBatchNorm on the CPU",
        value=_accept_sync_batch_norm_on_cpu,
    ),
    _distributed_patch(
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
    _issued_warnings.clear()
    with applied(PATCHES), contextlib.closing(_nccl_rule_patches):
        yield
