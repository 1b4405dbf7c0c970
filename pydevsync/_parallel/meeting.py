"""Lets the threads of one step wait for each other, and combine a value from each.

A *meeting* is like an all-reduce between threads, except that a thread may skip it. A thread is
known by its *position*, which is that of its replica.
"""

import dataclasses
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

# Meetings are named by tuples. If threads wait for different ones, the lowest is held first.
Key = tuple[int, ...]
_Value = TypeVar("_Value")
_Result = TypeVar("_Result")


class Abandoned(BaseException):
    """Another thread has failed. It is no Exception, so that a model's handlers let it pass."""


class Missed(Exception):
    """The others have held this meeting already, while the thread waited for another."""


@dataclasses.dataclass(frozen=True)
class _Arrival(Generic[_Value]):
    key: Key
    value: _Value


class Meetings(Generic[_Value, _Result]):
    """The meetings of some threads, each of which must ``leave`` in the end.

    One is held when every thread waits or has left, among those that wait for it. So a thread that
    skips a meeting holds up nobody.

    Attributes:
        completed: The keys of the meetings that have been held.
    """

    def __init__(self, thread_count: int) -> None:
        self.completed: set[Key] = set()
        self._condition = threading.Condition()
        self._present_count = thread_count
        self._waiting: dict[int, _Arrival[_Value]] = {}  # by position
        self._results: dict[int, _Result] = {}  # by position, until its thread has woken
        self._has_failed = False

    def attend(
        self,
        position: int,
        key: Key,
        value: _Value,
        combine: Callable[[dict[int, _Value]], dict[int, _Result]],
    ) -> _Result:
        """Wait for the others, and return this thread's result.

        Args:
            combine: It turns the values of those who have come, by their positions, into a result
                for each. Only one of the threads calls it.

        Raises:
            Missed: The meeting has been held without this thread.
            Abandoned: Another thread has failed.
        """
        with self._condition:
            if key in self.completed:
                raise Missed
            self._waiting[position] = _Arrival(key, value)
            try:
                self._wake_if_all_are_waiting()
                while position not in self._results:
                    if self._has_failed:
                        raise Abandoned
                    if self._is_next(key):
                        self._hold(key, combine)
                    else:
                        self._condition.wait()
                return self._results[position]
            finally:
                self._waiting.pop(position, None)
                self._results.pop(position, None)

    def leave(self) -> None:
        """Tell the others not to wait for this thread any more."""
        with self._condition:
            self._present_count -= 1
            self._wake_if_all_are_waiting()

    def abandon(self) -> None:
        """Make every thread that waits, or comes to, raise :class:`Abandoned`."""
        with self._condition:
            self._has_failed = True
            self._condition.notify_all()

    def _wake_if_all_are_waiting(self) -> None:
        if len(self._waiting) == self._present_count:
            self._condition.notify_all()

    def _is_next(self, key: Key) -> bool:
        """Return whether this meeting can be held now."""
        if len(self._waiting) < self._present_count:
            return False
        return key == min(arrival.key for arrival in self._waiting.values())

    def _hold(self, key: Key, combine: Callable[[dict[int, _Value]], dict[int, _Result]]) -> None:
        """Combine the values of the threads that wait for this meeting, and let those go on."""
        values = {
            position: self._waiting[position].value
            for position in sorted(self._waiting)
            if self._waiting[position].key == key
        }
        results = combine(values)
        self.completed.add(key)
        for position in values:
            del self._waiting[position]
            self._results[position] = results[position]
        self._condition.notify_all()
