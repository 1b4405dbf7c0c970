"""Aligns the calling thread, and every thread that starts later."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from pydevsync._align import mode
from pydevsync._align.policy import Policy
from pydevsync._patches import Patch, applied

# The policy that a thread gets when it starts.
_policy: Policy | None = None


def _start(start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    """Start a thread whose ``run`` is aligned."""
    policy = _policy
    original_run = thread.run

    def aligned_run() -> None:
        del thread.run  # The thread and this closure would keep each other alive.
        with contextlib.nullcontext() if policy is None else mode.aligning(policy):
            original_run()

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
    """Align this thread, and those that start in the block, until the block ends."""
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
