"""Remembers what trials have shown, by the layout of a call's arguments."""

import dataclasses
from collections.abc import Callable

from pydevsync._batches import cut_rules
from pydevsync._batches.cut_rules import Arguments, Dims, Reading
from pydevsync._batches.merging import Known
from pydevsync._batches.trial import Outcome

MAX_LAYOUTS = 32
# How many calls of one layout are tried while several readings agree.
MAX_TRIES = 4
_MAX_FLAG_LENGTH = 32


@dataclasses.dataclass
class _Entry:
    context: object
    layout: object
    dims: Dims | None  # None where the default reading is to be made anew for each call
    known: Known


def flags(arguments: Arguments) -> dict[str, object]:
    """Return the arguments that may switch a model to other work, such as ``mode="encode"``."""

    def is_flag(value: object) -> bool:
        if isinstance(value, str):
            return value.isidentifier() and len(value) <= _MAX_FLAG_LENGTH
        return isinstance(value, bool)

    return {path: value for path, value in arguments.items() if is_flag(value)}


class Memory:
    """The readings of one model."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._unsettled: list[tuple[object, object]] = []  # a context and a layout for each try

    def earlier_dims(self) -> list[Dims]:
        return [entry.dims for entry in self._entries if entry.dims is not None]

    def _recall(
        self, arguments: Arguments, default: Reading, *, dim: int, context: object
    ) -> tuple[Reading, Known] | None:
        default_dims = cut_rules.dims_of(default)
        for entry in self._entries:
            if entry.context != context:
                continue
            reading = default
            if entry.dims is not None and entry.dims != default_dims:
                batch, _ = cut_rules.default_batch(arguments, dim)
                reading = cut_rules.read(arguments, dim=dim, batch=batch, chosen=entry.dims)
            if cut_rules.layout_of(reading, dim) == entry.layout:
                return reading, entry.known
        return None

    def reading_for(
        self,
        arguments: Arguments,
        *,
        dim: int,
        state: object,
        run_trial: Callable[[], Outcome | None],
    ) -> tuple[Reading, Known]:
        """Return how to cut a call and merge its outputs, from memory or else from a trial.

        Args:
            state: What else the model's work depends on, such as whether it is training.
            run_trial: It returns None if there can be no trial now.
        """
        default = cut_rules.default_reading(arguments, dim)
        context = state, dim, flags(arguments)
        recalled = self._recall(arguments, default, dim=dim, context=context)
        if recalled is not None:
            return recalled
        is_full = len(self._entries) + len(self._unsettled) // MAX_TRIES >= MAX_LAYOUTS
        if is_full or cut_rules.sample_count(default) < 2:
            return default, {}
        outcome = run_trial()
        if outcome is None:
            return default, {}

        attempt = context, cut_rules.layout_of(default, dim)
        if not outcome.is_final and self._unsettled.count(attempt) < MAX_TRIES - 1:
            self._unsettled.append(attempt)
            return outcome.reading, outcome.known
        dims: Dims | None = cut_rules.dims_of(outcome.reading)
        if not outcome.is_proved and dims == cut_rules.dims_of(default):
            dims = None
        layout = cut_rules.layout_of(outcome.reading, dim)
        self._entries.append(_Entry(context, layout, dims, outcome.known))
        return outcome.reading, outcome.known
