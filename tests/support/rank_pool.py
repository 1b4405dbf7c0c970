"""A pool of processes that stay alive between tests, and run a check as the ranks of a group.

Starting a process takes seconds, and making a gloo group takes milliseconds. So the processes are
kept, and each test gets a new group: no state, and no broken connection, reaches the next test.
"""

import contextlib
import datetime
import gc
import itertools
import multiprocessing
import os
import pickle
import socket
import time
import traceback
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import torch
import torch.distributed as dist

from pydevsync.testing import enable_virtual_devices

MAX_RANKS = 3
_CHECK_SECONDS = 200
# Once one rank has failed, this is how long the others get before they are killed.
_GRACE_SECONDS = 10


def loopback_interface():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


class Ranks(NamedTuple):
    """The ranks that run a check: all of a default group of ``world_size``, or a subgroup."""

    world_size: int
    subgroup: tuple[int, ...] | None = None

    @property
    def size(self):
        return self.world_size if self.subgroup is None else len(self.subgroup)


class _Rank:
    """The state of one process of the pool."""

    def __init__(self, rank, device_type):
        self._rank = rank
        self._store = None
        self._subgroup = None
        self._device = torch.device("cpu")
        if device_type == "virt":
            self._device = enable_virtual_devices(MAX_RANKS)[rank]
            torch.accelerator.set_device_index(rank)

    def leave_group(self):
        self._store = None
        self._subgroup = None
        if dist.is_initialized():
            dist.destroy_process_group()

    def _join_group(self, ranks, store):
        self.leave_group()
        dist.init_process_group(
            "gloo",
            store=dist.FileStore(store, ranks.world_size),
            rank=self._rank,
            world_size=ranks.world_size,
            timeout=datetime.timedelta(seconds=_CHECK_SECONDS),
        )
        if ranks.subgroup is not None:
            self._subgroup = dist.new_group(ranks.subgroup)
        # No rank may fail and leave while another still connects. torch counts a group that it
        # could not make, so that one would look for the next group under another name.
        dist.barrier()
        self._store = store

    def run(self, check, ranks, store, keywords):
        if store != self._store:
            self._join_group(ranks, store)
        torch.manual_seed(0)
        if ranks.subgroup is None:
            check(device=self._device, **keywords)
        elif self._rank in ranks.subgroup:
            check(device=self._device, group=self._subgroup, **keywords)


def _serve(rank, device_type, connection):
    """Run each check that the parent sends, and answer with None or a traceback."""
    os.environ["GLOO_SOCKET_IFNAME"] = loopback_interface()
    torch.set_num_threads(1)
    state = _Rank(rank, device_type)
    with contextlib.suppress(EOFError):  # The parent has ended.
        while True:
            request = connection.recv_bytes()
            failure = None
            try:
                state.run(*pickle.loads(request))
            except BaseException:  # pytest's own failures are no Exceptions.
                failure = traceback.format_exc()
            connection.send(failure)
            if failure is not None:
                # This closes the connections, so that no other rank goes on waiting for this one.
                state.leave_group()
                gc.collect()


class _Worker(NamedTuple):
    process: BaseProcess
    connection: Connection


class RankPool:
    """Up to ``MAX_RANKS`` processes, each started when it is first needed.

    Args:
        device_type: "cpu", or "virt" to give each rank a virtual device of its own.
        folder: Where the groups' stores go.
    """

    def __init__(self, device_type, folder):
        self._device_type = device_type
        self._stores = (str(folder / f"store{number}") for number in itertools.count())
        self._workers = {}
        self.forget_group()

    def forget_group(self):
        """Make the next check start with a new process group."""
        self._ranks = None
        self._store = None

    def run(self, check, ranks, **keywords):
        """Call ``check(device=..., **keywords)`` on each rank, and fail if it does on any.

        On a subgroup, the check also gets ``group=``.
        """
        if ranks != self._ranks:
            self._ranks = ranks
            self._store = next(self._stores)
        request = pickle.dumps((check, ranks, self._store, keywords))
        for rank in range(ranks.world_size):
            if rank not in self._workers:
                self._start(rank)
        busy = set(range(ranks.world_size))
        try:
            for rank in busy:
                self._workers[rank].connection.send_bytes(request)
            failures = self._collect_failures(busy)
            failures += [f"rank {rank} did not finish." for rank in busy]
            assert not failures, "\n".join(failures)
        except BaseException:
            self.forget_group()
            for rank in busy:
                self._kill(rank)
            raise

    def _collect_failures(self, busy):
        """Take each rank that answers out of ``busy``, and return the failures, earliest first."""
        failures = []
        deadline = time.monotonic() + _CHECK_SECONDS
        while busy and time.monotonic() < deadline:
            rank_at = {self._workers[rank].connection: rank for rank in busy}
            for connection in wait(list(rank_at), timeout=deadline - time.monotonic()):
                rank = rank_at[connection]
                busy.remove(rank)
                try:
                    failure = connection.recv()
                except (EOFError, OSError):
                    failure = "Its process has ended."
                    self._kill(rank)
                if failure is not None:
                    failures.append(f"rank {rank} failed. {failure}")
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return failures

    def _start(self, rank):
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(
            target=_serve, args=(rank, self._device_type, theirs), daemon=True
        )
        process.start()
        theirs.close()
        self._workers[rank] = _Worker(process, ours)

    def _kill(self, rank):
        worker = self._workers.pop(rank)
        worker.process.kill()
        worker.process.join()
        worker.connection.close()

    def close(self):
        for rank in list(self._workers):
            self._kill(rank)
