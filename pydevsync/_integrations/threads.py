"""Aligns the calling thread, and every thread that starts later."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from pydevsync._align import mode
from pydevsync._align.repair import Policy
from pydevsync._patches import Patch, applied

_policy: Policy | None = None


def _start(start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    policy = _policy
    run = thread.run

    def aligned_run() -> None:
        del thread.run
        with contextlib.nullcontext() if policy is None else mode.aligning(policy):
            run()

    vars(thread)["run"] = aligned_run
    start(thread)


PATCHES = (
    Patch(
        owner="threading:Thread",
        name="start",
        reason="A function mode belongs to one thread, so each new thread gets its own.",
        feature="alignment in new threads",
        value=_start,
    ),
)


@contextlib.contextmanager
def aligned(policy: Policy) -> Iterator[None]:
    """Align under this policy for the block."""
    global _policy
    own_mode = mode.AlignMode(policy)
    mode.add_mode(own_mode)
    _policy = policy
    try:
        with applied(PATCHES):
            yield
    finally:
        _policy = None
        # Other threads keep their mode, which now does nothing.
        policy.align = False
        policy.fast_loss = False
        policy.is_uninstalled = True
        mode.remove_mode(own_mode)
