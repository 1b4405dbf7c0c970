"""Repairs ``torch.cuda.FloatTensor`` and its like, as constructors and as the default type."""

from collections.abc import Callable

from torch import Tensor

from pydevsync._align.missing import devices, gpu_marks
from pydevsync._integrations import tensor_types
from pydevsync._integrations.missing.handlers import announce_cpu_for
from pydevsync._patches import Patch, wrapped_in_place


def _construct(cuda_type: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    """Make a tensor of a CUDA type, on the stand-in if its device is missing."""
    if not devices.cuda_is_missing():
        if "device" in kwargs:
            kwargs["device"] = devices.replace_if_missing(kwargs["device"], index_type="cuda")
        return cuda_type(*args, **kwargs)
    announce_cpu_for(kwargs.pop("device", None))
    tensor = tensor_types.cpu_type(cuda_type)(*args, **kwargs)
    # Given a numpy array, the CPU's constructor shares its memory and CUDA's copies it.
    if args and hasattr(args[0], "__array_interface__"):
        tensor = tensor.clone()
    gpu_marks.mark(tensor)
    return tensor


# The parameter is named as torch's is, since a program may pass it by keyword.
def _set_default_tensor_type(set_default: Callable[[object], None], t: object) -> None:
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
