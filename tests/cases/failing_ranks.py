"""The ranks of test_launch.py that fail, after they have started processes of their own."""

import os
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist

from cases.children import start_descendant_without_environment, start_descendants

# Only the first and the last real-time signal have names.
NAMELESS_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 3


def fail(ending, folder):
    """Make the last rank fail, while the others wait for it. Files in ``folder`` name the pids."""
    start_descendants(folder)
    if ending in ("raise", "hang"):
        start_descendant_without_environment(folder)
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        Path(folder).with_name("failing").touch()
        if ending == "raise":
            sys.stdout.close()
            raise ValueError("cannot read\r\n" + os.fsdecode(b"\xff.jpg"))
        if ending == "exit":
            sys.exit(0)
        if ending == "vanish":
            os._exit(3)
        if ending == "hang":
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGKILL if ending == "kill" else NAMELESS_SIGNAL)
    dist.barrier()


def fork_and_exit():
    """Return the exit code of a forked process that leaves through the frames of its rank."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    dist.destroy_process_group()  # as it exits, a fork would wait for gloo's threads for ever
    pid = os.fork()
    if pid == 0:
        sys.exit(5)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
