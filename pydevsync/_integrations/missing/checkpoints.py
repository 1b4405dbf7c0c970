"""Loads what was saved from a missing device: ``torch.load``, plain pickles and TorchScript."""

from collections.abc import Callable
from typing import Any

from pydevsync._align.missing import copies, devices
from pydevsync._patches import Patch, wrapped_in_place


def _restore_location(restore: Callable[..., Any], storage: object, location: str) -> Any:
    stand_in = devices.stand_in(location)
    if stand_in is None:
        return restore(storage, location)
    restored = restore(storage, str(stand_in))
    if stand_in.type == "cpu":
        copies.mark_storage(restored)
    return restored


def _storage_to(to: Callable[..., Any], storage: Any, *, device: object, **kwargs: Any) -> Any:
    """Move a storage, as ``map_location=lambda storage, location: storage.cuda()`` does."""
    return to(storage, device=devices.existing(device), **kwargs)


def _load_script(
    load: Callable[..., Any], f: Any, map_location: object = None, *args: Any, **kwargs: Any
) -> Any:
    if map_location is not None:
        return load(f, devices.existing(map_location), *args, **kwargs)
    # The archive is read in C++, so only a failure shows that it names a GPU.
    can_rewind = hasattr(f, "seekable") and f.seekable()
    start = f.tell() if can_rewind else None
    try:
        return load(f, None, *args, **kwargs)
    except (RuntimeError, AssertionError) as error:
        about_cuda = "cuda" in str(error).lower() or "NVIDIA" in str(error)
        can_retry = can_rewind or not hasattr(f, "read")
        if not (about_cuda and can_retry and devices.cuda_is_missing()):
            raise
    if can_rewind:
        f.seek(start)
    return load(f, devices.existing("cuda"), *args, **kwargs)


_FEATURE = "loading from a missing device"
PATCHES = (
    Patch(
        owner="torch.serialization",
        name="default_restore_location",
        reason="A storage that was saved from a missing device goes to its stand-in.",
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
        value=_load_script,
        method=wrapped_in_place,
        optional=True,
    ),
)
