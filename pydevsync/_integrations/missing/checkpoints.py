"""Loads what was saved from a missing device: ``torch.load``, plain pickles and TorchScript."""

from collections.abc import Callable
from typing import Any

from pydevsync._align.missing import devices, gpu_marks
from pydevsync._patches import Patch, wrapped_in_place


def _restore_location(
    restore: Callable[[object, str], object], storage: object, location: str
) -> object:
    """Put a loaded storage on the device that it was saved from, or on that one's stand-in."""
    stand_in = devices.find_stand_in(location)
    if stand_in is None:
        return restore(storage, location)
    restored = restore(storage, str(stand_in))
    if stand_in.type == "cpu":
        gpu_marks.mark_storage(restored)
    return restored


def _storage_to(
    to: Callable[..., object], storage: object, *, device: object, **kwargs: object
) -> object:
    """Move a storage, as ``map_location=lambda storage, location: storage.cuda()`` does."""
    return to(storage, device=devices.replace_if_missing(device), **kwargs)


def _load_torchscript(
    load: Callable[..., object],
    f: Any,
    map_location: object = None,
    *args: object,
    **kwargs: object,
) -> object:
    """Load a TorchScript archive from a path or a file, onto the CPU if it needs a missing GPU."""
    if map_location is not None:
        return load(f, devices.replace_if_missing(map_location), *args, **kwargs)
    # The archive is read in C++, so only a failure shows that it names a GPU.
    can_rewind = hasattr(f, "seekable") and f.seekable()
    start = f.tell() if can_rewind else None
    try:
        return load(f, None, *args, **kwargs)
    except (RuntimeError, AssertionError) as error:
        is_about_cuda = "cuda" in str(error).lower() or "NVIDIA" in str(error)
        is_path = not hasattr(f, "read")
        can_retry = can_rewind or is_path
        if not (is_about_cuda and can_retry and devices.cuda_is_missing()):
            raise
    if can_rewind:
        f.seek(start)
    return load(f, devices.replace_if_missing("cuda"), *args, **kwargs)


_FEATURE = "loading from a missing device"
PATCHES = (
    Patch(
        owner="torch.serialization",
        name="default_restore_location",
        reason="A storage that was saved from a missing device goes to the one that replaces it.",
        feature=_FEATURE,
        value=_restore_location,
        method=wrapped_in_place,
    ),
    Patch(
        owner="torch:UntypedStorage",
        name="to",
        reason="A `map_location` function may name a missing device.",
        feature=_FEATURE,
        value=_storage_to,
    ),
    Patch(
        owner="torch.jit",
        name="load",
        reason="A TorchScript archive may name a missing device.",
        feature=_FEATURE,
        value=_load_torchscript,
        method=wrapped_in_place,
        optional=True,
    ),
)
