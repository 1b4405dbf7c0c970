"""A process group, and the small exchange with which every call on it begins.

That exchange has the same size whatever the call, so ranks that disagree find out from it. Sent
straight to the back end, their data would be misread, or abort the process.
"""

import contextlib
import dataclasses
import hashlib
import pickle
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pydevsync._backends import CPU
from pydevsync._devices import current_device

Note = TypeVar("Note")

_HEADER = struct.Struct("<q?16s")  # the note's length, whether the frame may grow, and a digest
_LARGEST_FRAME = 1 << 20
_PLAIN_ERRORS = (TypeError, ValueError, IndexError)


@dataclasses.dataclass
class Memory:
    """Every rank of a group has the same, since it changes only by what all of them receive."""

    frame: int = 1024
    calls: int = 0
    device: torch.device | None = None  # the exception: this rank's accelerator
    shard_lengths: dict[bool, list[int]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Failure:
    kind: type[Exception]
    text: str


_memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()


class Team:
    """``rank`` counts within the group. Messages name global ranks, as ``src`` and ``dst`` do."""

    def __init__(self, who: str, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                f"{who}: there is no process group. Start the processes with pydevsync.launch, or "
                "call torch.distributed.init_process_group."
            )
        self.who = who
        self.group: Any = dist.group.WORLD if group is None else group
        self.rank = dist.get_rank(self.group)
        if self.rank < 0:
            raise ValueError(f"{who}: rank {dist.get_rank()} is not a member of this group.")
        self.ranks = dist.get_process_group_ranks(self.group)
        self.size = len(self.ranks)
        self.memory = _memories.setdefault(self.group, Memory())
        self._backends = dict(p.split(":") for p in dist.get_backend_config(self.group).split(","))

    def member(self, name: str, rank: int | None) -> int:
        """The place in the group of a global rank. None is the first."""
        if rank is not None and (type(rank) is not int or rank not in self.ranks):
            raise ValueError(
                f"{self.who}: {name} is {rank!r}, but the group has ranks {self.ranks}."
            )
        return 0 if rank is None else self.ranks.index(rank)

    def adopt(self, devices: Iterable[torch.device]) -> None:
        """A program need not make its device current, so the first one that it uses counts."""
        if self.memory.device is None:
            self.memory.device = next((device for device in devices if device != CPU), None)

    def wire(self, accelerated: bool) -> torch.device:
        """Where a buffer must be for the back end. gloo only ever gets host memory."""
        if accelerated or "cpu" not in self._backends:
            device = self.group.bound_device_id or self.memory.device or current_device()
            if self._backends.get(device.type, "gloo") != "gloo":
                return device
        return CPU

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                f"{self.who} did not complete on rank {self.ranks[self.rank]}. Every rank of the "
                f"group must make the same calls, in backward too; one may have skipped this one, "
                f"or ended. {error}"
            ) from error

    def gather_bytes(self, buffer: Tensor) -> list[Tensor]:
        """All ranks' buffers have one size."""
        received = list(buffer.new_empty((self.size, len(buffer))).unbind())
        with self.talking():
            dist.all_gather(received, buffer, self.group)
        return received

    def _gather(self, data: bytes, size: int) -> list[bytes]:
        buffer = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
        return [
            part.cpu().numpy().tobytes() for part in self.gather_bytes(buffer.to(self.wire(False)))
        ]

    def _share_bytes(self, note: bytes, grow: bool) -> list[bytes]:
        header = _HEADER.pack(len(note), grow, hashlib.sha256(note).digest()[:16])
        frames = self._gather(header + note, self.memory.frame)
        self.memory.calls += 1
        if all(frame.startswith(header) for frame in frames):
            return [note] * self.size
        lengths, growing, _ = zip(*map(_HEADER.unpack_from, frames), strict=True)
        notes = [frame[_HEADER.size :] for frame in frames]
        if max(lengths) > len(notes[0]):
            notes = self._gather(note, max(lengths))
            if all(growing) and max(lengths) < _LARGEST_FRAME:
                self.memory.frame = max(lengths) * 9 // 8 + _HEADER.size
        return [data[:length] for data, length in zip(notes, lengths, strict=True)]

    def share(self, call: str, prepare: Callable[[], Note], *, grow: bool = False) -> list[Note]:
        """What ``prepare()`` returns on each rank. If it raises on one, all of them raise.

        It takes one collective if the notes are equal or short. With ``grow``, notes as long as
        these count as short from now on.

        Args:
            call: The operation and its options, in which all ranks must agree.
        """
        own: Any
        try:
            own = call, prepare()
            data = pickle.dumps(own)
        except Exception as error:
            kind = next((cls for cls in _PLAIN_ERRORS if isinstance(error, cls)), RuntimeError)
            self._share_bytes(pickle.dumps((call, _Failure(kind, str(error)))), grow)
            raise
        notes = [
            own if item == data else pickle.loads(item) for item in self._share_bytes(data, grow)
        ]
        for rank, (_, note) in zip(self.ranks, notes, strict=True):
            if isinstance(note, _Failure):
                raise note.kind(f"{self.who}: rank {rank} could not take part. {note.text}")
        for index, (other, _) in enumerate(notes):
            if other != notes[0][0]:
                raise self.disagreement("the operation", index, notes[0][0], other)
        return [note for _, note in notes]

    def disagreement(self, subject: str, index: int, first: object, other: object) -> ValueError:
        return ValueError(
            f"{self.who}: the ranks disagree on {subject}: rank {self.ranks[0]} has {first!s:.300},"
            f" but rank {self.ranks[index]} has {other!s:.300}. No data was exchanged."
        )
