"""Finds how a value that each micro-batch has reduced over its rows makes up the whole call's.

A rule is a sum, or a mean with some weights. Several rules may fit the first call, as rows and
labels do until a batch is padded. So all are kept, and a call on which they differ is tried anew.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync import _tree
from pydevsync._backends import CPU
from pydevsync._batches import evidence
from pydevsync._batches.cut_rules import Arguments
from pydevsync._batches.merging import Combination
from pydevsync._migration import migrate_tensors
from pydevsync._pipeline import means

SUM = "sum"
ROWS = "rows"
FIRST = "first"
OWN_DIVISOR = "the divisor of the cross-entropy that it is"

_IGNORE_INDEX = -100
# Two merges of the same values that are this close count as one.
_NOISE = 1e-6

Weights = Mapping[str, Sequence[float]]


class Undecided(Exception):
    """The rules that have fitted an output so far differ for this call. Its text is the path."""


def _divisor_rule(number: int) -> str:
    return f"divisor {number}"


def _labels(tensor: Tensor) -> Tensor:
    return (tensor.long() != _IGNORE_INDEX).sum()


class Piece(NamedTuple):
    """What the weights of one micro-batch may come from."""

    rows: int
    arguments: Arguments
    means: Sequence[means.Mean]

    def _tensors(self) -> dict[str, Tensor]:
        found = {}
        for path, value in self.arguments.items():
            leaves, shape = _tree.flatten(value, "enable_pipeline", path)
            for index, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.dim():
                    found[path + _tree.path_of(shape, index)] = leaf.detach()
        return found

    def weighings(self) -> dict[str, Callable[[], Tensor]]:
        """Return what computes the micro-batch's weight, for each rule that is a mean."""
        found: dict[str, Callable[[], Tensor]] = {ROWS: lambda: torch.tensor(self.rows, device=CPU)}
        for number, mean in enumerate(self.means):
            found[_divisor_rule(number)] = mean.divisor
        # A kernel that we do not see into may divide by the count of labels or of a mask's ones.
        for path, tensor in self._tensors().items():
            if not (tensor.is_floating_point() or tensor.is_complex()):
                found[f"labels in {path}"] = functools.partial(_labels, tensor)
                found[f"shifted labels in {path}"] = functools.partial(_labels, tensor[..., 1:])
                found[f"mask {path}"] = tensor.count_nonzero
        return found


def read_weights(pieces: Sequence[Piece], rules: Collection[str] | None = None) -> Weights:
    """Return all micro-batches' weights under these rules, or all. The host waits for them."""
    weighings = [piece.weighings() for piece in pieces]
    shared = [rule for rule in rules or weighings[0] if all(rule in each for each in weighings)]
    found = migrate_tensors({rule: [each[rule]() for each in weighings] for rule in shared}, CPU)
    return {rule: [weight.item() for weight in weights] for rule, weights in found.items()}


def own_divisors(values: Sequence[Tensor], pieces: Sequence[Piece]) -> list[Tensor] | None:
    """Return the divisors, if each value is itself a cross-entropy of its micro-batch."""
    divisors = []
    for value, piece in zip(values, pieces, strict=True):
        found = [mean for mean in piece.means if mean.is_cross_entropy and mean.is_still(value)]
        if not found:
            return None
        divisors.append(found[0].divisor())
    return divisors


def _shares(rule: str, weights: Weights, count: int) -> Sequence[float] | None:
    """Return the factor of each micro-batch's value, or None if this call lacks the rule."""
    if rule == SUM:
        return [1] * count
    if rule == FIRST:
        return [1] + [0] * (count - 1)
    if rule not in weights:
        return None
    total = sum(weights[rule])
    return [weight / total if total else math.nan for weight in weights[rule]]


def _merged(shares: Sequence[float], values: Sequence[Tensor]) -> Tensor:
    terms = [value.double() * share for value, share in zip(values, shares, strict=True) if share]
    return torch.stack(terms).sum(0)


def fitting_rules(
    whole: Tensor,
    values: Sequence[Tensor],
    weights: Weights,
    *,
    among: Sequence[str] | None,
    limit: float,
) -> list[str]:
    """Return the rules that make ``whole`` from the micro-batches' values."""
    if among is None:
        among = [SUM, *weights] if whole.is_floating_point() else [SUM, FIRST]
    errors = {}
    for rule in among:
        if shares := _shares(rule, weights, len(values)):
            errors[rule] = evidence.distance(_merged(shares, values), whole.double())
    if errors.get(OWN_DIVISOR, math.inf) <= limit:
        return [OWN_DIVISOR]
    noise = min(limit, 10 * min(errors.values(), default=0) + _NOISE)
    return [rule for rule, error in errors.items() if error <= noise]


def _guess(values: Sequence[Tensor], pieces: Sequence[Piece]) -> tuple[str, Sequence[Any]]:
    """Return how to combine values that no trial has seen, and with which weights."""
    if divisors := own_divisors(values, pieces):
        return "mean", divisors
    is_divided_already = pieces[0].arguments.get("kwargs['num_items_in_batch']") is not None
    if is_divided_already or not values[0].is_floating_point():
        return "sum", ()
    losses = [[mean for mean in piece.means if mean.is_cross_entropy] for piece in pieces]
    if all(len(of_piece) == 1 for of_piece in losses):
        return "mean", [loss.divisor() for (loss,) in losses]
    return "mean", [piece.rows for piece in pieces]


class Combiner:
    """Combines the outputs of one call whose shapes do not follow the rows.

    Args:
        rules: By its path, those that have fitted each output.
        was_tried: Whether a trial could tell no more about this call.
    """

    def __init__(
        self, rules: Mapping[str, Sequence[str]], pieces: Sequence[Piece], was_tried: bool
    ) -> None:
        self._rules = rules
        self._pieces = pieces
        self._was_tried = was_tried

    def __call__(self, path: str, values: Sequence[Tensor]) -> Combination:
        rules = self._rules.get(path)
        if rules is None or OWN_DIVISOR in rules:
            return Combination(*_guess(values, self._pieces), values)
        weights = {} if len(rules) == 1 and rules[0] == SUM else read_weights(self._pieces, rules)
        rule = self._choose(path, rules, values, weights)
        if rule in (SUM, FIRST):
            return Combination(rule, (), values)
        # A mean over nothing is 0 / 0, whose gradient is NaN even where it is multiplied by 0.
        pairs = zip(values, weights[rule], strict=True)
        return Combination(
            "mean", weights[rule], [v if weight else v.detach() for v, weight in pairs]
        )

    def _choose(
        self, path: str, rules: Sequence[str], values: Sequence[Tensor], weights: Weights
    ) -> str:
        shares = {rule: _shares(rule, weights, len(values)) for rule in rules}
        if _are_alike([torch.tensor(each) for each in shares.values() if each], len(rules)):
            return rules[0]
        read = migrate_tensors([value.detach() for value in values], CPU)
        results = [_merged(each, read) for each in shares.values() if each]
        used = [_divisor_rule(number) for number in means.behind(values[0], self._pieces[0].means)]
        is_constant = not used and SUM not in rules and _are_alike(read, len(read))
        # Equal results do not mean equal gradients, as when a head starts at zero.
        if _are_alike(results, len(rules)) and (is_constant or not values[0].requires_grad):
            return rules[0]
        likely = [rule for rule in rules if rule in (SUM, *used)]
        if self._was_tried and used and 0 < len(likely) < len(rules):
            return self._choose(path, likely, values, weights)
        raise Undecided(path)


def _are_alike(tensors: Sequence[Tensor], count: int) -> bool:
    """Return whether there are ``count`` tensors, and all are equal but for rounding."""
    errors = (evidence.distance(tensor.double(), tensors[0].double()) for tensor in tensors[1:])
    return len(tensors) == count and all(error <= _NOISE for error in errors)
