"""Keeps the results of DataParallel's trials, by the layout of a call's arguments."""

from collections.abc import Callable
from typing import NamedTuple

from pydevsync._batches import split_rules
from pydevsync._batches.merging import MergeDecisions
from pydevsync._batches.split_rules import Arguments, Dims, SplitSpec
from pydevsync._batches.trial import TrialResult

MAX_LAYOUTS = 32
# How many calls of one layout get a trial while several specs agree.
MAX_TRIALS = 4
_MAX_FLAG_LENGTH = 32


def flags_of(arguments: Arguments) -> dict[str, object]:
    """Return the arguments that may switch a model to other work, such as ``mode="encode"``."""
    return {path: value for path, value in arguments.items() if _is_flag(value)}


def _is_flag(value: object) -> bool:
    if isinstance(value, str):
        return value.isidentifier() and len(value) <= _MAX_FLAG_LENGTH
    return isinstance(value, bool)


class _Key(NamedTuple):
    """The calls for which a trial holds.

    Attributes:
        context: All that must be equal besides the layout: the model's state, ``dim`` and flags.
    """

    context: object
    layout: object


class _Entry(NamedTuple):
    """The result of a trial.

    Attributes:
        dims: Those of the spec, or None if each call is to get its own default spec.
    """

    key: _Key
    dims: Dims | None
    merge_decisions: MergeDecisions


class TrialCache:
    """The results of one model's trials."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        # A key for each trial that did not settle its layout, so a key may repeat.
        self._unsettled_trials: list[_Key] = []

    def earlier_dims(self) -> list[Dims]:
        """Return the dimensions that trials have chosen, which a new trial should try early."""
        return [entry.dims for entry in self._entries if entry.dims is not None]

    def spec_for(
        self,
        arguments: Arguments,
        *,
        dim: int,
        state: object,
        run_trial: Callable[[], TrialResult | None],
    ) -> tuple[SplitSpec, MergeDecisions]:
        """Return how to split a call and merge its outputs, from the cache or else from a trial.

        Args:
            state: What else the model's work depends on, such as whether it is training.
            run_trial: Returns the result of a trial of this call, or None if there can be none now.
        """
        default = split_rules.default_spec(arguments, dim)
        context = state, dim, flags_of(arguments)
        cached = self._look_up(arguments, default, dim=dim, context=context)
        if cached is not None:
            return cached
        if self._is_full() or split_rules.sample_count(default) < 2:
            return default, {}
        result = run_trial()
        if result is None:
            return default, {}
        self._store(result, default, dim=dim, context=context)
        return result.spec, result.merge_decisions

    def _is_full(self) -> bool:
        unsettled_layouts = len(self._unsettled_trials) // MAX_TRIALS
        return len(self._entries) + unsettled_layouts >= MAX_LAYOUTS

    def _look_up(
        self, arguments: Arguments, default: SplitSpec, *, dim: int, context: object
    ) -> tuple[SplitSpec, MergeDecisions] | None:
        default_dims = split_rules.dims_of(default)
        for entry in self._entries:
            if entry.key.context != context:
                continue
            spec = default
            if entry.dims is not None and entry.dims != default_dims:
                batch, _ = split_rules.default_batch(arguments, dim)
                spec = split_rules.make_spec(arguments, dim=dim, batch=batch, overrides=entry.dims)
            if split_rules.layout_of(spec, dim) == entry.key.layout:
                return spec, entry.merge_decisions
        return None

    def _store(self, result: TrialResult, default: SplitSpec, *, dim: int, context: object) -> None:
        """Keep a trial's result, unless the next call of this layout should get a trial too."""
        default_key = _Key(context, split_rules.layout_of(default, dim))
        trials_so_far = self._unsettled_trials.count(default_key) + 1
        if not result.is_final and trials_so_far < MAX_TRIALS:
            self._unsettled_trials.append(default_key)
            return
        dims: Dims | None = split_rules.dims_of(result.spec)
        if not result.is_proved and dims == split_rules.dims_of(default):
            dims = None
        key = _Key(context, split_rules.layout_of(result.spec, dim))
        self._entries.append(_Entry(key, dims, result.merge_decisions))
