"""The repairs of missing devices that the function mode cannot make, since it sees no call.

Each module patches one area of torch or transformers. ``_align/missing`` has the mode's repairs,
and says what a stand-in is.
"""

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
from pydevsync._patches import applied, replaced

PATCHES = (
    *runtime.PATCHES,
    *streams.PATCHES,
    *legacy_types.PATCHES,
    *checkpoints.PATCHES,
    *random_states.PATCHES,
    *data_loaders.PATCHES,
    *data_parallel.PATCHES,
    *hub_kernels.PATCHES,
)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Repair missing devices, in the whole process, for the block."""
    with (
        replaced(devices, "enabled", True),
        replaced(_devices, "stand_in", devices.find_stand_in),
        applied(PATCHES),
    ):
        yield
