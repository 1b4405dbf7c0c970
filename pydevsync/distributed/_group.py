"""Wraps a process group for one call: its ranks, its devices, and how the ranks agree.

A *member* is a rank as counted within the group. Errors, ``src`` and ``dst`` use global ranks.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pydevsync import _settings, _torch_private
from pydevsync._backends import CPU
from pydevsync._devices import current_device
from pydevsync.distributed._channel import Channel
from pydevsync.distributed._messages import KnownMessages, Message, make_message

if TYPE_CHECKING:
    from pydevsync.distributed._agreement import Agreement

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The other ranks raise an error as the first of these types that it has, or as a RuntimeError.
_SHARED_ERROR_TYPES = (TypeError, ValueError, IndexError)


def unobserved() -> contextlib.AbstractContextManager[None]:
    """Hide our buffers from the program's modes and transforms, cheaply if it has none."""
    if _torch_private.is_traced():
        return _torch_private.unobserved()
    return _torch_private.without_function_modes()


class Failure(NamedTuple):
    """An exception of one rank, in a form that any other can raise."""

    error_type: type[Exception]
    text: str


def failure_of(error: Exception) -> Failure:
    for error_type in _SHARED_ERROR_TYPES:
        if isinstance(error, error_type):
            return Failure(error_type, str(error))
    return Failure(RuntimeError, str(error))


class GroupState:
    """What is kept about a process group between calls. It must not keep the group alive.

    Attributes:
        backends: The name of the back end for each type of device.
        is_open: Whether the group has been prepared, which its first call does.
        calls: How many calls the group has had.
        shard_lengths: The length of each rank's shard in the last loss. The key says whether the
            logits were split along their classes.
        device: This rank's accelerator, once a call has shown which that is.
        agreements: The plans of recent calls, by their messages' headers and this rank's devices.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank = dist.get_rank(group)
        self.ranks = dist.get_process_group_ranks(group)
        config = dist.get_backend_config(group)  # such as "cpu:gloo,cuda:nccl"
        self.backends = dict(pair.split(":") for pair in config.split(","))
        self.has_only_gloo = set(self.backends.values()) == {"gloo"}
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
        self.agreements: dict[object, Agreement] = {}


_states: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupState] = weakref.WeakKeyDictionary()


def is_open(process_group: dist.ProcessGroup | None) -> bool:
    """Return whether a group, or for None the default one, has had its first call."""
    if not _states:
        return False
    group = dist.group.WORLD if process_group is None else process_group
    state = _states.get(group) if isinstance(group, dist.ProcessGroup) else None
    return state is not None and state.is_open


def _state_of(caller: str, group: dist.ProcessGroup) -> GroupState:
    # For a rank that it leaves out, new_group returns an integer in place of a group.
    state = _states.get(group) if isinstance(group, dist.ProcessGroup) else None
    if state is None:
        if dist.get_rank(group) < 0:
            raise ValueError(f"{caller}: rank {dist.get_rank()} is not a member of this group.")
        state = GroupState(group)
        _states[group] = state
    return state


class Group:
    """A process group for the time of one call.

    Attributes:
        caller: The public function that errors name.
        rank: The member that this process is.
        ranks: The global rank of each member.
        call_number: Counts the calls on the group, and is the same on every rank.
    """

    def __init__(self, caller: str, process_group: dist.ProcessGroup | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                f"{caller}: there is no process group. Start the processes with pydevsync.launch, "
                "or call torch.distributed.init_process_group."
            )
        if process_group is None:
            process_group = dist.group.WORLD
            assert process_group is not None
        self.caller = caller
        self.process_group = process_group
        self.state = _state_of(caller, self.process_group)
        self.state.calls += 1
        self.call_number = self.state.calls
        self.rank = self.state.rank
        self.ranks = self.state.ranks
        self.size = len(self.ranks)

    def resolve_rank(self, name: str, rank: int | None) -> int:
        """Return the global rank that the argument ``name`` stands for. None is the first."""
        if rank is None:
            return self.ranks[0]
        if type(rank) is not int or rank not in self.ranks:
            raise ValueError(
                f"{self.caller}: {name} is {rank!r}, but the group has ranks {self.ranks}."
            )
        return rank

    def note_accelerator(self, devices: Iterable[torch.device]) -> None:
        """Note this rank's accelerator: the first that it uses, which need not be current."""
        if self.state.device is None:
            for device in devices:
                if device != CPU:
                    self.state.device = device
                    return

    def comm_device(self, *, uses_accelerator: bool) -> torch.device:
        """Return where a buffer must be for the back end. gloo only ever gets host memory.

        Args:
            uses_accelerator: Whether any rank has a tensor of this call on an accelerator.
        """
        state = self.state
        if not state.has_only_gloo and (uses_accelerator or "cpu" not in state.backends):
            device = self.process_group.bound_device_id or state.device or current_device()
            if state.backends.get(device.type, "gloo") != "gloo":
                return device
        return CPU

    def communicate(
        self,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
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
            slots = list(received.view(self.size, len(sent)).unbind())
            self.communicate(dist.all_gather, slots, sent, self.process_group)
        else:
            # Newer versions of torch have renamed the function.
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            self.communicate(gather, received, sent, self.process_group)

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        channel = self.state.channel
        device = CPU if channel.has_own_backend else self.comm_device(uses_accelerator=False)
        with unobserved():
            return self.communicate(channel.gather, self.process_group, device, data)

    def _open(self) -> None:
        """Prepare the group at its first call, which is always checked."""
        try:
            is_checked = _settings.check_ranks()
        except ValueError:
            is_checked = True  # the call reports the bad value to the other ranks
        flags = [flag for (flag,) in self._gather_bytes(bytes([is_checked]))]
        for member, flag in enumerate(flags):
            if flag != flags[0]:
                raise self.disagreement("PYDEVSYNC_CHECK_RANKS", member, flags[0], flag)
        device = self.comm_device(uses_accelerator=False)
        # Messages get a back end of their own if they would otherwise go through a device. They
        # also do if calls are unchecked, since those must never take another's header for data.
        if self.size > 1 and (device != CPU or not is_checked):
            with unobserved():
                self.communicate(self.state.channel.connect, self.process_group, device)
        self.state.is_open = True

    def _share(self, own: Message) -> list[Message]:
        if not self.state.is_open:
            self._open()
        return self.state.messages.share(own, self._gather_bytes)

    def report_error(self, error: Exception) -> None:
        """Take part in ``agree`` with an error, which the other ranks then raise."""
        self._share(make_message("", failure_of(error)))

    def agree(self, own: Message) -> list[Message]:
        """Return every rank's message, or raise on all if one has failed or is in another call."""
        messages = self._share(own)
        for rank, message in zip(self.ranks, messages, strict=True):
            if type(message.content) is Failure:
                error_type, text = message.content
                raise error_type(f"{self.caller}: rank {rank} could not take part. {text}")
        for member, message in enumerate(messages):
            if message.call != messages[0].call:
                raise self.disagreement("the operation", member, messages[0].call, message.call)
        return messages

    def disagreement(
        self, subject: str, member: int, of_first: object, of_member: object
    ) -> ValueError:
        """Return the error for a member that differs from the first, with what each of them has."""
        return ValueError(
            f"{self.caller}: the ranks disagree on {subject}: rank {self.ranks[0]} has "
            f"{of_first!s:.300}, but rank {self.ranks[member]} has {of_member!s:.300}. No data was "
            "exchanged."
        )
