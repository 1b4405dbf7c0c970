"""The options under which a thread is aligned."""

import dataclasses

from pydevsync._align.moves import MoveLog


@dataclasses.dataclass(kw_only=True)
class Policy:
    """The options of one ``auto_align`` or ``install``, and its log of moves.

    Attributes:
        strict: Whether to raise ``DeviceMismatch`` in place of each repair.
        max_bytes: The size of the largest tensor that may be moved.
        fast_loss: Whether torch's cross-entropy goes to our kernels.
        align: Whether mixed calls are handled at all. ``install`` also needs the function mode for
            ``fast_loss`` or ``missing_devices`` alone.
        is_uninstalled: Whether ``uninstall`` has run, so that a suspended mode must not return.
    """

    strict: bool
    max_bytes: int
    fast_loss: bool
    align: bool = True
    move_log: MoveLog = dataclasses.field(default_factory=MoveLog)
    is_uninstalled: bool = False
