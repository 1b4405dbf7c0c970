"""Shares a message from each rank before any data moves, in most calls by its header alone.

A header has the same size whatever the call, so ranks that disagree find out from it. Sent straight
to the back end, their data would be misread, or abort the process.

A header holds a digest of the message, and its *numbers*: those parts that often change from call
to call, such as lengths. The message itself is sent, as a pickle, only if the digests differ and
one of them is new to the group.
"""

import collections
import hashlib
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_DIGEST_BYTES = 16
_MAX_NUMBERS = 45
# The digest, how many numbers follow, and the numbers: 48 integers of 64 bits.
_HEADER = struct.Struct(f"<{_DIGEST_BYTES}sq{_MAX_NUMBERS}q")
# In place of the count, it says that the numbers did not fit, and are covered by the digest.
_TOO_MANY = -1

_LENGTH = struct.Struct("<q")
# Pickles up to this size take one collective, and longer ones two.
_FRAME_BYTES = 2048
_MAX_KNOWN_MESSAGES = 4096
_MAX_KNOWN_BYTES = 8 << 20

# Given this rank's bytes, it returns those of each rank. All have one length.
Gather = Callable[[bytes], list[bytes]]


class Message(NamedTuple):
    """What one rank says about one call.

    Attributes:
        call: The operation and its options, in which all ranks must agree.
        content: A value that nothing changes, and whose ``repr`` tells it from any other.
        numbers: Integers of 64 bits.
        header: Stands for all of these, so it can be the key of a cache.
    """

    call: str
    content: Any
    numbers: Sequence[int]
    header: bytes


def make_message(call: str, content: object, numbers: Sequence[int] = ()) -> Message:
    """Return a message with its header."""
    in_header: Sequence[int] = ()
    in_digest: Sequence[int] = ()
    if len(numbers) <= _MAX_NUMBERS:
        in_header = numbers
        count = len(numbers)
    else:
        in_digest = numbers
        count = _TOO_MANY
    text = repr((call, content, in_digest)).encode()
    digest = hashlib.sha256(text).digest()[:_DIGEST_BYTES]
    padding = [0] * (_MAX_NUMBERS - len(in_header))
    header = _HEADER.pack(digest, count, *in_header, *padding)
    return Message(call, content, numbers, header)


def _with_header(message: Message, header: bytes) -> Message:
    """Return the message that a header stands for, given one with the same digest."""
    if header == message.header:
        return message
    _digest, count, *numbers = _HEADER.unpack(header)
    return Message(message.call, message.content, numbers[:count], header)


def _gather_uneven(data: bytes, gather: Gather) -> list[bytes]:
    """Return each rank's bytes, whose lengths may differ."""
    # A frame is the length, and as much of the data as fits.
    own_frame = _LENGTH.pack(len(data)) + data[:_FRAME_BYTES].ljust(_FRAME_BYTES)
    frames = gather(own_frame)
    lengths = [_LENGTH.unpack_from(frame)[0] for frame in frames]
    if max(lengths) <= _FRAME_BYTES:
        padded = [frame[_LENGTH.size :] for frame in frames]
    else:
        padded = gather(data.ljust(max(lengths)))
    return [item[:length] for item, length in zip(padded, lengths, strict=True)]


class _KnownMessage(NamedTuple):
    message: Message
    pickle_bytes: int


class KnownMessages:
    """The messages that the ranks of one group have lately sent in full.

    All ranks must find the same ones missing, or only some would go on to exchange them. So this
    changes only by what every rank receives, and never by what one of them knows alone.
    """

    def __init__(self) -> None:
        # The key is the digest. The least recently used comes first.
        self._known: collections.OrderedDict[bytes, _KnownMessage] = collections.OrderedDict()
        self._bytes = 0

    def share(self, own: Message, gather: Gather) -> list[Message]:
        """Return every rank's message."""
        headers = gather(own.header)
        if headers.count(own.header) == len(headers):
            return [own] * len(headers)
        digests = [header[:_DIGEST_BYTES] for header in headers]
        if len(set(digests)) == 1:
            return [_with_header(own, header) for header in headers]
        if not all(digest in self._known for digest in digests):
            self._learn(own, digests, gather)
        messages = []
        for digest, header in zip(digests, headers, strict=True):
            self._known.move_to_end(digest)
            messages.append(_with_header(self._known[digest].message, header))
        self._forget_oldest()
        return messages

    def _learn(self, own: Message, digests: Sequence[bytes], gather: Gather) -> None:
        """Have each rank whose message is new send it in full, and remember those."""
        is_known = own.header[:_DIGEST_BYTES] in self._known
        pickles = _gather_uneven(b"" if is_known else pickle.dumps(own), gather)
        for digest, data in zip(digests, pickles, strict=True):
            if digest not in self._known:
                self._known[digest] = _KnownMessage(pickle.loads(data), len(data))
                self._bytes += len(data)

    def _forget_oldest(self) -> None:
        while len(self._known) > _MAX_KNOWN_MESSAGES or self._bytes > _MAX_KNOWN_BYTES:
            _digest, oldest = self._known.popitem(last=False)
            self._bytes -= oldest.pickle_bytes
