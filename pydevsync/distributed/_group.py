"""A process group as one call sees it: its ranks, its devices, and how the ranks agree."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pydevsync import _settings, _torch_private
from pydevsync._backends import CPU
from pydevsync._devices import current_device
from pydevsync.distributed._channel import Channel
from pydevsync.distributed._messages import KnownMessages, Message, make_message

Result = TypeVar("Result")

_PLAIN_ERRORS = (TypeError, ValueError, IndexError)


def unobserved() -> contextlib.AbstractContextManager[None]:
    """Hide our buffers from the program's modes and transforms, cheaply if it has none."""
    if _torch_private.is_traced():
        return _torch_private.unobserved()
    return _torch_private.without_function_modes()


class Failure(NamedTuple):
    """An exception of one rank, in a form that any other can raise."""

    kind: type[Exception]
    text: str


def failure_of(error: Exception) -> Failure:
    kind = next((cls for cls in _PLAIN_ERRORS if isinstance(error, cls)), RuntimeError)
    return Failure(kind, str(error))


class GroupState:
    """What is kept about a process group between calls. It must not keep the group alive."""

    def __init__(self, group: Any) -> None:
        self.rank = dist.get_rank(group)
        self.ranks = dist.get_process_group_ranks(group)
        self.backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self.is_only_on_host = set(self.backends.values()) == {"gloo"}
        self.channel = Channel()
        self.sum_options = dist.AllreduceOptions()
        self.sum_options.asyncOp = False  # NCCL then runs on the current stream
        # These are the same on every rank.
        self.is_open = False
        self.calls = 0
        self.messages = KnownMessages()
        self.shard_lengths: dict[bool, list[int]] = {}
        # These are this rank's own.
        self.device: torch.device | None = None
        self.agreements: dict[object, Any] = {}


_states: weakref.WeakKeyDictionary[Any, GroupState] = weakref.WeakKeyDictionary()


def is_open(process_group: Any) -> bool:
    """Return whether a group, or for None the default one, has had its first call."""
    if not _states:
        return False
    group = dist.group.WORLD if process_group is None else process_group
    state = _states.get(group) if isinstance(group, dist.ProcessGroup) else None
    return state is not None and state.is_open


def _state_of(caller: str, group: Any) -> GroupState:
    state = _states.get(group) if isinstance(group, dist.ProcessGroup) else None
    if state is None:
        if dist.get_rank(group) < 0:
            raise ValueError(f"{caller}: rank {dist.get_rank()} is not a member of this group.")
        state = _states[group] = GroupState(group)
    return state


class Group:
    """A process group for the time of one call.

    Attributes:
        rank: Counts within the group. Errors name global ranks, as ``src`` and ``dst`` do.
        ranks: The global rank of each member.
        number: Counts the calls on the group, and is the same on every rank.
    """

    def __init__(self, caller: str, process_group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                f"{caller}: there is no process group. Start the processes with pydevsync.launch, "
                "or call torch.distributed.init_process_group."
            )
        self.caller = caller
        self.process_group: Any = dist.group.WORLD if process_group is None else process_group
        self.state = _state_of(caller, self.process_group)
        self.state.calls += 1
        self.number = self.state.calls
        self.rank = self.state.rank
        self.ranks = self.state.ranks
        self.size = len(self.ranks)

    def member(self, name: str, rank: int | None) -> int:
        """Return the place in the group of a global rank. None is the first."""
        if rank is None:
            return 0
        if type(rank) is not int or rank not in self.ranks:
            raise ValueError(
                f"{self.caller}: {name} is {rank!r}, but the group has ranks {self.ranks}."
            )
        return self.ranks.index(rank)

    def adopt(self, devices: Iterable[torch.device]) -> None:
        """Note this rank's accelerator: the first that it uses, which need not be current."""
        if self.state.device is None:
            for device in devices:
                if device != CPU:
                    self.state.device = device
                    return

    def comm_device(self, accelerated: bool) -> torch.device:
        """Return where a buffer must be for the back end. gloo only ever gets host memory."""
        state = self.state
        if not state.is_only_on_host and (accelerated or "cpu" not in state.backends):
            device = self.process_group.bound_device_id or state.device or current_device()
            if state.backends.get(device.type, "gloo") != "gloo":
                return device
        return CPU

    def communicate(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        """Call a function that waits for the other ranks, and explain it if they do not come."""
        try:
            return function(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                f"{self.caller} did not complete on rank {self.ranks[self.rank]}. Every rank of "
                "the group must make the same calls, in backward too; one may have skipped this "
                f"one, or ended. {error}"
            ) from error

    def sum_(self, tensor: Tensor) -> None:
        """Do what ``dist.all_reduce`` does, without the time that its checks take."""
        work = self.process_group.allreduce([tensor], self.state.sum_options)
        if work is not None:
            work.wait()

    def all_to_all_on_host(self, received: Tensor, sent: Tensor) -> None:
        """Exchange equal pieces of two contiguous buffers, cut along their first dimension."""
        self.communicate(lambda: self.process_group.alltoall_base(received, sent, [], []).wait())

    def all_gather(self, received: Tensor, sent: Tensor) -> None:
        """Fill a flat buffer with each rank's flat buffer in turn. Those have one size."""
        if sent.is_cpu:
            rows = list(received.view(self.size, len(sent)).unbind())
            self.communicate(dist.all_gather, rows, sent, self.process_group)
        else:
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            self.communicate(gather, received, sent, self.process_group)

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        channel = self.state.channel
        device = CPU if channel.has_own_backend else self.comm_device(accelerated=False)
        with unobserved():
            return self.communicate(channel.gather, self.process_group, device, data)

    def _open(self) -> None:
        """Prepare the group at its first call, which is always checked."""
        try:
            is_checked = _settings.check_ranks()
        except ValueError:
            is_checked = True  # the call reports the bad value to the other ranks
        codes = self._gather_bytes(bytes([is_checked]))
        for index, code in enumerate(codes):
            if code != codes[0]:
                raise self.disagreement("PYDEVSYNC_CHECK_RANKS", index, codes[0][0], code[0])
        device = self.comm_device(accelerated=False)
        # An unchecked call must never take the header of another rank's call for data.
        if self.size > 1 and (device != CPU or not is_checked):
            with unobserved():
                self.communicate(self.state.channel.connect, self.process_group, device)
        self.state.is_open = True

    def _share(self, own: Message) -> list[Message]:
        if not self.state.is_open:
            self._open()
        return self.state.messages.share(own, self._gather_bytes)

    def report(self, error: Exception) -> None:
        """Take part in ``agree`` with an error, which the other ranks then raise."""
        self._share(make_message("", failure_of(error)))

    def agree(self, own: Message) -> list[Message]:
        """Return every rank's message, or raise on all if one has failed or is in another call."""
        messages = self._share(own)
        for rank, message in zip(self.ranks, messages, strict=True):
            if type(message.content) is Failure:
                kind, text = message.content
                raise kind(f"{self.caller}: rank {rank} could not take part. {text}")
        for index, message in enumerate(messages):
            if message.call != messages[0].call:
                raise self.disagreement("the operation", index, messages[0].call, message.call)
        return messages

    def disagreement(self, subject: str, index: int, first: object, other: object) -> ValueError:
        """Return the error for a member that differs from the first."""
        return ValueError(
            f"{self.caller}: the ranks disagree on {subject}: rank {self.ranks[0]} has "
            f"{first!s:.300}, but rank {self.ranks[index]} has {other!s:.300}. No data was "
            "exchanged."
        )
