"""The function mode's repairs of calls that name a missing device, or that need the host.

Start at :func:`repair`. Each ``_repair_*`` function takes the same four arguments as it does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._align.arguments import Args, Kwargs, TorchFunction, get_argument, replace_argument
from pydevsync._align.calls import Call
from pydevsync._align.missing import devices, generators, gpu_marks, log
from pydevsync._backends import CPU

# It makes a call as the mode would without these repairs, and so may still align it.
Run = Callable[[TorchFunction, Args, Kwargs], Any]


def _stand_in_for_transfer(
    tensor: object, device: object, index_type: str | None = None
) -> torch.device | None:
    """Return the device's stand-in. A fake tensor needs none, since it may be on any device."""
    if isinstance(tensor, Tensor) and type(tensor) is not Tensor:
        is_fake = not torch.compiler.is_compiling() and _torch_private.is_fake(tensor)
        if is_fake:
            return None
    return devices.find_stand_in(device, index_type)


def _surely_means_host(device: object) -> bool:
    """Return whether the program means the host by this device, and not the GPU's stand-in.

    A ``torch.device("cpu")`` may not, since it is often what a program picks in place of the GPU.
    """
    return isinstance(device, str) and device == "cpu"


def _run_and_propagate_marks(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    return gpu_marks.propagate((*args, *kwargs.values()), run(func, args, kwargs))


def _repair_to(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    tensor = args[0]
    device = get_argument(args, kwargs, 1, "device")  # It may also be a dtype or a tensor.
    stand_in = _stand_in_for_transfer(tensor, device)
    if stand_in is not None:
        args, kwargs = replace_argument(args, kwargs, 1, "device", stand_in)
        result = run(func, args, kwargs)
        return gpu_marks.as_if_on_gpu(tensor, result) if stand_in == CPU else result
    result = run(func, args, kwargs)
    if gpu_marks.is_marked(device):
        return gpu_marks.as_if_on_gpu(tensor, result)
    if _surely_means_host(device):
        return gpu_marks.as_if_on_host(tensor, result)
    return gpu_marks.propagate(args, result)


def _repair_type_as(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    tensor = args[0]
    other = get_argument(args, kwargs, 1, "other")
    result = run(func, args, kwargs)
    if gpu_marks.is_marked(other):
        return gpu_marks.as_if_on_gpu(tensor, result)
    return gpu_marks.propagate(args, result)


def _repair_cuda(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    tensor = args[0]
    device = get_argument(args, kwargs, 1, "device")
    # x.cuda(y.device) names the CPU if that stands in for y's GPU.
    if device is None or (isinstance(device, torch.device) and device.type == "cpu"):
        device = "cuda"
    stand_in = _stand_in_for_transfer(tensor, device, index_type="cuda")
    if stand_in is None:
        return run(func, args, kwargs)
    if stand_in == CPU:
        memory_format = kwargs.get("memory_format", torch.preserve_format)
        return gpu_marks.as_if_on_gpu(tensor, tensor.to(CPU, memory_format=memory_format))
    args, kwargs = replace_argument(args, kwargs, 1, "device", stand_in)
    return run(func, args, kwargs)


def _repair_cpu(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    tensor = args[0]
    return gpu_marks.as_if_on_host(tensor, run(func, args, kwargs))


def _repair_type(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Run ``tensor.type(torch.cuda.FloatTensor)``, where the type may also be given by name."""
    tensor = args[0]
    type_name = get_argument(args, kwargs, 1, "dtype")
    if isinstance(type_name, type):
        # The name of a proxy from tensor_types.py includes its module.
        _, _, class_name = type_name.__name__.rpartition(".")
        type_name = f"{type_name.__module__}.{class_name}"
    names_cuda = isinstance(type_name, str) and type_name.startswith("torch.cuda.")
    if not names_cuda or _stand_in_for_transfer(tensor, "cuda") is None:
        return _run_and_propagate_marks(run, func, args, kwargs)
    cpu_type_name = type_name.replace("torch.cuda.", "torch.")
    args, kwargs = replace_argument(args, kwargs, 1, "dtype", cpu_type_name)
    return gpu_marks.as_if_on_gpu(tensor, run(func, args, kwargs))


def _repair_device(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Make a ``torch.device``. That needs no device, but an index alone needs an accelerator."""
    if len(args) == 1 and devices.is_index(args[0]) and not devices.has_accelerator():
        stand_in = devices.find_stand_in(args[0])
        if stand_in is not None:
            return stand_in
    return func(*args, **kwargs)


def _repair_parse_to(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Read the arguments of ``Module.to``. Each of the module's tensors is repaired after that."""
    device = get_argument(args, kwargs, 0, "device")
    if gpu_marks.is_marked(device):
        # torch returns a new device object, which would not count as marked.
        _, *other_options = func(*args, **kwargs)
        return gpu_marks.MARKED_DEVICE, *other_options
    if devices.is_index(device):
        index = int(device)
        # -1 is what get_device() gives for a tensor on the GPU's stand-in.
        if index >= -1 and not devices.has_accelerator():
            args, kwargs = replace_argument(args, kwargs, 0, "device", f"cuda:{max(index, 0)}")
    return func(*args, **kwargs)


def _announce_no_pinning() -> None:
    log.announce("there is no accelerator to pin memory for; using ordinary memory")


def _repair_pin_memory(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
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


def _repair_record_stream(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    tensor = args[0]
    if tensor.is_cpu and devices.cuda_is_missing():
        devices.announce_cpu()
        return None
    return run(func, args, kwargs)


def _repair_numpy(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Give numpy a read-only copy of a tensor that is on an accelerator."""
    tensor = args[0]
    if tensor.is_cpu or tensor.is_meta or kwargs.get("force"):
        return run(func, args, kwargs)
    array = tensor.cpu().numpy()
    log.announce("numpy cannot read an accelerator's memory; using a read-only copy on the CPU")
    # On the CPU a write would reach the tensor. Here it would be lost, so it must raise.
    array.flags.writeable = False
    dtype = get_argument(args, kwargs, 1, "dtype")
    return array if dtype is None else array.astype(dtype, copy=False)


def _repair_factory(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Make any other call that has a ``device``, a ``generator`` or ``pin_memory``."""
    if kwargs.get("pin_memory") and not devices.has_accelerator():
        _announce_no_pinning()
        kwargs = {**kwargs, "pin_memory": False}
    source = args[0] if args else None
    device = kwargs.get("device")
    stand_in = _stand_in_for_transfer(source, device)
    if stand_in is not None:
        kwargs = {**kwargs, "device": stand_in}

    result = _repair_generator(run, func, args, kwargs)

    if not isinstance(result, Tensor) or _surely_means_host(device):
        return result
    is_meant_for_gpu = stand_in == CPU or gpu_marks.is_marked(device)
    if not is_meant_for_gpu:
        return gpu_marks.propagate(args, result)
    if func in (torch.as_tensor, torch.asarray) and isinstance(source, np.ndarray):
        # On the CPU these share the array's memory, which a tensor on the GPU would not.
        result = result.detach().clone().requires_grad_(result.requires_grad)
    return gpu_marks.as_if_on_gpu(source, result)


def _repair_generator(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """Make a call whose generator, if it has one, may be on another type of device."""
    generator = kwargs.get("generator")
    if func is torch.poisson:  # the one function that also takes it by position
        generator = get_argument(args, kwargs, 1, "generator")
    if generator is None or torch.compiler.is_compiling():
        return run(func, args, kwargs)
    if isinstance(generator, torch.Generator) and not _torch_private.is_faking_devices():
        call = Call(func, args, kwargs)
        device = generators.find_mismatched_device(call, generator)
        if device is not None:
            return generators.draw_and_copy(call, generator, device)
    return run(func, args, kwargs)


_REPAIRS: dict[TorchFunction, Callable[[Run, TorchFunction, Args, Kwargs], object]] = {
    Tensor.to: _repair_to,
    Tensor.cuda: _repair_cuda,
    Tensor.cpu: _repair_cpu,
    Tensor.type: _repair_type,
    Tensor.type_as: _repair_type_as,
    Tensor.pin_memory: _repair_pin_memory,
    Tensor.record_stream: _repair_record_stream,
    Tensor.numpy: _repair_numpy,
    Tensor.__array__: _repair_numpy,
    torch.device: _repair_device,
    torch.poisson: _repair_factory,
}
# The mode must send each call of these here, whatever its arguments are.
FUNCTIONS = frozenset(_REPAIRS)
# So too for this one. torch.compile cannot trace a set or a dictionary that holds it.
PARSE_TO = _torch_private.parse_to


def repair(run: Run, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Make a call through ``run``, with whatever repair it needs."""
    if func in FUNCTIONS:
        return _REPAIRS[func](run, func, args, kwargs)
    if func is PARSE_TO:
        return _repair_parse_to(run, func, args, kwargs)
    if "device" in kwargs or "generator" in kwargs or "pin_memory" in kwargs:
        return _repair_factory(run, func, args, kwargs)
    return _run_and_propagate_marks(run, func, args, kwargs)
