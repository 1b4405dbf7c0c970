"""The function mode's repairs of calls that name a missing device, or that need the host."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._align.calls import Call
from pydevsync._align.missing import copies, devices, generators, log
from pydevsync._backends import CPU

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# It makes a call as the mode would without these repairs.
Run = Callable[[Any, Args, Kwargs], Any]


def _argument(args: Args, kwargs: Kwargs, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def _with_argument(
    args: Args, kwargs: Kwargs, position: int, name: str, value: object
) -> tuple[Args, Kwargs]:
    if len(args) > position:
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}


def _stand_in_for_transfer(
    tensor: object, device: object, index_type: str | None = None
) -> torch.device | None:
    """Return the device's stand-in. A fake tensor needs none, since it may be on any device."""
    if isinstance(tensor, Tensor) and type(tensor) is not Tensor:
        is_fake = not torch.compiler.is_compiling() and _torch_private.is_fake(tensor)
        if is_fake:
            return None
    return devices.stand_in(device, index_type)


def _to(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    device = _argument(args, kwargs, 1, "device")
    stand_in = _stand_in_for_transfer(tensor, device)
    if stand_in is not None:
        result = run(func, *_with_argument(args, kwargs, 1, "device", stand_in))
        return copies.as_if_on_gpu(tensor, result) if stand_in == CPU else result
    result = run(func, args, kwargs)
    if copies.is_marked(device):
        return copies.as_if_on_gpu(tensor, result)
    if _is_host(device):
        return copies.as_if_on_host(tensor, result)
    return copies.pass_on(args, result)


def _is_host(device: object) -> bool:
    """Whether the program surely means the host.

    A ``torch.device("cpu")`` may not, since it is often what a program picks in place of the GPU.
    """
    return isinstance(device, str) and device == "cpu"


def _type_as(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    result = run(func, args, kwargs)
    if copies.is_marked(_argument(args, kwargs, 1, "other")):
        return copies.as_if_on_gpu(args[0], result)
    return copies.pass_on(args, result)


def _cuda(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    device = _argument(args, kwargs, 1, "device")
    is_default = device is None or (isinstance(device, torch.device) and device.type == "cpu")
    stand_in = _stand_in_for_transfer(tensor, "cuda" if is_default else device, "cuda")
    if stand_in is None:
        return run(func, args, kwargs)
    memory_format = kwargs.get("memory_format", torch.preserve_format)
    if stand_in == CPU:
        return copies.as_if_on_gpu(tensor, tensor.to(CPU, memory_format=memory_format))
    return run(func, *_with_argument(args, kwargs, 1, "device", stand_in))


def _cpu(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    return copies.as_if_on_host(args[0], run(func, args, kwargs))


def _run_as_it_is(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    return copies.pass_on((*args, *kwargs.values()), run(func, args, kwargs))


def _type(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    name = _argument(args, kwargs, 1, "dtype")
    if isinstance(name, type):
        name = f"{name.__module__}.{name.__name__.rpartition('.')[2]}"
    names_cuda = isinstance(name, str) and name.startswith("torch.cuda.")
    if not names_cuda or _stand_in_for_transfer(args[0], "cuda") is None:
        return _run_as_it_is(run, func, args, kwargs)
    on_cpu = name.replace("torch.cuda.", "torch.")
    result = run(func, *_with_argument(args, kwargs, 1, "dtype", on_cpu))
    return copies.as_if_on_gpu(args[0], result)


def _device(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Make a ``torch.device``. That needs no device, but an index alone needs an accelerator."""
    if len(args) == 1 and devices.is_index(args[0]) and not devices.has_accelerator():
        return devices.stand_in(args[0]) or func(*args, **kwargs)
    return func(*args, **kwargs)


def _parse_to(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Read the arguments of ``Module.to``. Each of the module's tensors is repaired after that."""
    device = _argument(args, kwargs, 0, "device")
    if copies.is_marked(device):
        _, *other_options = func(*args, **kwargs)
        return copies.GPU, *other_options
    if devices.is_index(device) and device >= -1 and not devices.has_accelerator():
        args, kwargs = _with_argument(args, kwargs, 0, "device", f"cuda:{max(device, 0)}")
    return func(*args, **kwargs)


def _announce_no_pinning() -> None:
    log.announce("there is no accelerator to pin memory for; using ordinary memory")


def _pin_memory(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if tensor.is_meta:
        return run(func, args, kwargs)
    if not tensor.is_cpu:
        log.announce("a tensor on an accelerator cannot be pinned; leaving it there")
        return tensor
    if not devices.has_accelerator():
        _announce_no_pinning()
        return tensor.clone()
    return run(func, args, kwargs)


def _record_stream(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if args[0].is_cpu and devices.cuda_is_missing():
        devices.announce_cpu()
        return None
    return run(func, args, kwargs)


def _numpy(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if tensor.is_cpu or tensor.is_meta or kwargs.get("force"):
        return run(func, args, kwargs)
    array = tensor.cpu().numpy()
    log.announce("numpy cannot read an accelerator's memory; using a read-only copy on the CPU")
    # On the CPU a write would reach the tensor. Here it would be lost, so it must raise.
    array.flags.writeable = False
    dtype = _argument(args, kwargs, 1, "dtype")
    return array if dtype is None else array.astype(dtype, copy=False)


def _create(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Make any other call that has a ``device``, a ``generator`` or ``pin_memory``."""
    if kwargs.get("pin_memory") and not devices.has_accelerator():
        _announce_no_pinning()
        kwargs = {**kwargs, "pin_memory": False}
    source = args[0] if args else None
    device = kwargs.get("device")
    stand_in = _stand_in_for_transfer(source, device)
    if stand_in is not None:
        kwargs = {**kwargs, "device": stand_in}
    result = _draw(run, func, args, kwargs)
    if not isinstance(result, Tensor) or _is_host(device):
        return result
    if stand_in != CPU and not copies.is_marked(device):
        return copies.pass_on(args, result)
    if func in (torch.as_tensor, torch.asarray) and isinstance(source, np.ndarray):
        result = result.detach().clone().requires_grad_(result.requires_grad)
    return copies.as_if_on_gpu(source, result)


def _draw(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    generator = kwargs.get("generator")
    if func is torch.poisson:  # the one function that also takes it by position
        generator = _argument(args, kwargs, 1, "generator")
    if generator is None or torch.compiler.is_compiling():
        return run(func, args, kwargs)
    if isinstance(generator, torch.Generator) and not _torch_private.is_faking_devices():
        call = Call(func, args, kwargs)
        device = generators.other_device(call, generator)
        if device is not None:
            return generators.draw_for(device, call, generator)
    return run(func, args, kwargs)


_REPAIRS: dict[Any, Callable[[Run, Any, Args, Kwargs], Any]] = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: _cpu,
    Tensor.type: _type,
    Tensor.type_as: _type_as,
    Tensor.pin_memory: _pin_memory,
    Tensor.record_stream: _record_stream,
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
    torch.device: _device,
    torch.poisson: _create,
}
FUNCTIONS = frozenset(_REPAIRS)
# This one is kept apart, since torch.compile cannot trace a set or a dictionary that holds it.
PARSE_TO = _torch_private.parse_to


def repair(run: Run, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Make a call through ``run``, with whatever repair it needs."""
    if func in FUNCTIONS:
        return _REPAIRS[func](run, func, args, kwargs)
    if func is PARSE_TO:
        return _parse_to(func, args, kwargs)
    if "device" in kwargs or "generator" in kwargs or "pin_memory" in kwargs:
        return _create(run, func, args, kwargs)
    return _run_as_it_is(run, func, args, kwargs)
