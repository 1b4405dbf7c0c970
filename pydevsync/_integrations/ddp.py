"""Repairs calls of torch.distributed that can only fail on this machine."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

Arguments = dict[str, Any]


def _drop_device_ids(arguments: Arguments) -> str | None:
    module = arguments["module"]
    if not (
        isinstance(module, torch.nn.Module)
        and (arguments.get("device_ids") or arguments.get("output_device"))
    ):
        return None
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    places = {str(p.device) for name, p in module.named_parameters() if name not in ignored}
    if len(places) <= 1 and places != {"cpu"}:
        return None
    arguments.update(device_ids=None, output_device=None)
    return (
        f"DistributedDataParallel's device_ids and output_device were dropped, because they cannot "
        f"apply to a model on {' and '.join(sorted(places))}."
    )


def _use_gloo(arguments: Arguments) -> str | None:
    backend = str(arguments.get("backend")).lower()
    has_gpu = torch.cuda.device_count() > 0
    if "nccl" not in backend or has_gpu:
        return None
    arguments["backend"] = "gloo"
    for name in ("device_id", "pg_options"):
        if name in arguments:
            arguments[name] = None
    return "the process group uses gloo, because NCCL needs a GPU and there is none."


def _repaired(
    function: Callable[..., Any], repair: Callable[[Arguments], str | None], warned: set[str]
) -> Any:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        if (change := repair(bound.arguments)) is None:
            return function(*args, **kwargs)
        if change not in warned:
            warned.add(change)
            warnings.warn(f"pydevsync: {change}", RuntimeWarning, stacklevel=2)
        return function(**bound.arguments)

    return wrapper


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """Each is an owner, a name and its new value."""
    if not dist.is_available():
        return
    warned: set[str] = set()
    yield (
        DistributedDataParallel,
        "__init__",
        _repaired(DistributedDataParallel.__init__, _drop_device_ids, warned),
    )
    for name in ("init_process_group", "new_group"):
        repaired = _repaired(getattr(dist, name), _use_gloo, warned)
        yield from ((owner, name, repaired) for owner in (dist, dist.distributed_c10d))
