"""The repairs of missing devices that the function mode cannot make, since it sees no call."""

import contextlib
from collections.abc import Iterator

from pydevsync import _devices
from pydevsync._align.missing import devices
from pydevsync._integrations.missing import (
    checkpoints,
    data_loaders,
    data_parallel,
    hub_kernels,
    legacy_types,
    random_states,
    runtime,
    streams,
)
from pydevsync._patches import replaced

_PARTS = (
    runtime,
    streams,
    legacy_types,
    checkpoints,
    random_states,
    data_loaders,
    data_parallel,
    hub_kernels,
)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(devices, "enabled", True))
        stack.enter_context(replaced(_devices, "stand_in", devices.stand_in))
        for part in _PARTS:
            for patch in part.patches():
                stack.enter_context(patch)
        yield
