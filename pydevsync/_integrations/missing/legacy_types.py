"""``torch.cuda.FloatTensor`` and its kind, as constructors and as the default type."""

from collections.abc import Callable
from typing import Any

from pydevsync._align.missing import copies, devices
from pydevsync._integrations import tensor_types
from pydevsync._patches import Patch, wrapped_in_place


def _construct(cuda_type: Any, *args: Any, **kwargs: Any) -> Any:
    if not devices.cuda_is_missing():
        if "device" in kwargs:
            kwargs["device"] = devices.existing(kwargs["device"], "cuda")
        return cuda_type(*args, **kwargs)
    if devices.stand_in(kwargs.pop("device", None), "cuda") is None:
        devices.announce_cpu()
    tensor = tensor_types.cpu_type(cuda_type)(*args, **kwargs)
    # Given a numpy array, the CPU's constructor shares its memory and CUDA's copies it.
    if args and hasattr(args[0], "__array_interface__"):
        tensor = tensor.clone()
    copies.mark(tensor)
    return tensor


def _set_default_tensor_type(set_default: Callable[[Any], None], t: Any) -> None:
    cuda_type = tensor_types.as_cuda_type(t)
    if cuda_type is None:
        set_default(t)
    elif devices.cuda_is_missing():
        devices.announce_cpu()
        set_default(tensor_types.cpu_type(cuda_type))
    else:
        set_default(cuda_type)


PATCHES = (
    *tensor_types.patches(_construct),
    Patch(
        owner="torch",
        name="set_default_tensor_type",
        reason="A CUDA type becomes the CPU's where there is no GPU.",
        feature=tensor_types.FEATURE,
        value=_set_default_tensor_type,
        method=wrapped_in_place,
        optional=True,
    ),
)
