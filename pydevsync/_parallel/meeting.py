"""Lets the threads of one step wait for each other, and combine a value from each."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

# Meetings are named by tuples. If threads wait for different ones, the lowest is held first.
Key = tuple[int, ...]
# It turns the values of those who have come, by their positions, into a result for each.
Combine = Callable[[dict[int, Any]], dict[int, Any]]


class Abandoned(BaseException):
    """Another thread has failed. It is no Exception, so that a model's handlers let it pass."""


class Missed(Exception):
    """The others have held this meeting already, while the thread waited for another."""


@dataclasses.dataclass
class _Arrival:
    key: Key
    value: Any
    is_answered: bool = False
    result: Any = None


class Meetings:
    """The meetings of some threads, each of which must ``leave`` in the end.

    One is held when every thread waits or has left, among those that wait for it. So a thread that
    skips a meeting holds up nobody.
    """

    def __init__(self, size: int) -> None:
        self.held: set[Key] = set()
        self._condition = threading.Condition()
        self._present = size
        self._waiting: dict[int, _Arrival] = {}
        self._has_failed = False

    def attend(self, position: int, key: Key, value: Any, combine: Combine) -> Any:
        """Wait for the others, and return this thread's result. One of them calls ``combine``."""
        arrival = _Arrival(key, value)
        with self._condition:
            if key in self.held:
                raise Missed
            self._waiting[position] = arrival
            try:
                self._wake_if_complete()
                while not arrival.is_answered:
                    if self._has_failed:
                        raise Abandoned
                    if self._is_next(key):
                        self._hold(key, combine)
                    else:
                        self._condition.wait()
            finally:
                self._waiting.pop(position, None)
        return arrival.result

    def leave(self) -> None:
        with self._condition:
            self._present -= 1
            self._wake_if_complete()

    def abandon(self) -> None:
        """Make every thread that waits, or comes to, raise :class:`Abandoned`."""
        with self._condition:
            self._has_failed = True
            self._condition.notify_all()

    def _wake_if_complete(self) -> None:
        if len(self._waiting) == self._present:
            self._condition.notify_all()

    def _is_next(self, key: Key) -> bool:
        if len(self._waiting) < self._present:
            return False
        return key == min(arrival.key for arrival in self._waiting.values())

    def _hold(self, key: Key, combine: Combine) -> None:
        positions = [each for each in sorted(self._waiting) if self._waiting[each].key == key]
        results = combine({position: self._waiting[position].value for position in positions})
        self.held.add(key)
        for position in positions:
            arrival = self._waiting.pop(position)
            arrival.result = results[position]
            arrival.is_answered = True
        self._condition.notify_all()
