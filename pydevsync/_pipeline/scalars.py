"""Finds how a value that each micro-batch has reduced over its rows makes up the whole call's.

A rule is a sum, or a mean with some weights. Several rules may fit the first call, as rows and
labels do until a batch is padded. So all are kept, and a call on which they differ is tried anew.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private, _tree
from pydevsync._backends import CPU
from pydevsync._batches import evidence
from pydevsync._batches.cut_rules import Arguments
from pydevsync._migration import migrate_tensors

SUM = "sum"
ROWS = "rows"
FIRST = "first"
OWN_DIVISOR = "the divisor of the loss that it is"

_IGNORE_INDEX = -100
# Two merges of the same values that are this close count as one.
_NOISE = 1e-6


class MeanLoss(NamedTuple):
    """A cross-entropy that the model has averaged over its labels."""

    loss: Tensor
    version: int
    target: Tensor
    weight: Tensor | None
    ignore_index: int

    def is_still(self, value: Tensor) -> bool:
        return value is self.loss and _torch_private.version_of(value) == self.version

    def divisor(self) -> Tensor:
        counted = self.target != self.ignore_index
        if self.weight is None:
            return counted.sum()
        weight = migrate_tensors(self.weight.detach(), self.target.device)
        return weight[self.target.long().where(counted, 0)].where(counted, 0).sum()


class Piece(NamedTuple):
    """What the weights of one micro-batch may come from."""

    rows: int
    arguments: Arguments
    mean_losses: Sequence[MeanLoss]

    def countable(self) -> dict[str, Tensor]:
        """Return, by their paths, the arguments that may be labels or masks."""
        found = {}
        for path, value in self.arguments.items():
            leaves, shape = _tree.flatten(value, "enable_pipeline", path)
            for index, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.dim():
                    found[path + _tree.path_of(shape, index)] = leaf.detach()
        return found

    def weights(self) -> dict[str, Tensor]:
        """Return the micro-batch's weight under each rule that is a mean."""
        weights = {ROWS: torch.tensor(self.rows, device=CPU)}
        for number, mean_loss in enumerate(self.mean_losses):
            weights[f"the divisor of loss {number}"] = mean_loss.divisor()
        for path, tensor in self.countable().items():
            if tensor.is_complex():
                continue
            if not tensor.is_floating_point():
                labels = tensor.long() != _IGNORE_INDEX
                weights[f"labels in {path}"] = labels.sum()
                weights[f"shifted labels in {path}"] = labels[..., 1:].sum()
            weights[f"mask {path}"] = tensor.count_nonzero()
            weights[f"shifted mask {path}"] = tensor[..., 1:].count_nonzero()
            if tensor.is_floating_point():
                weights[f"weights {path}"] = tensor.sum(dtype=torch.float32)
        return weights


def read_weights(pieces: Sequence[Piece]) -> dict[str, list[float]]:
    """Return all micro-batches' weights under each rule. The host waits for them."""
    found = migrate_tensors([piece.weights() for piece in pieces], CPU)
    shared = [rule for rule in found[0] if all(rule in each for each in found)]
    return {rule: [each[rule].item() for each in found] for rule in shared}


def own_divisors(values: Sequence[Tensor], pieces: Sequence[Piece]) -> list[Tensor] | None:
    """Return the divisors, if each value is itself a mean loss that its micro-batch has taken."""
    divisors = []
    for value, piece in zip(values, pieces, strict=True):
        mean_loss = next((each for each in piece.mean_losses if each.is_still(value)), None)
        if mean_loss is None:
            return None
        divisors.append(mean_loss.divisor())
    return divisors


def _merged(rule: str, stacked: Tensor, weights: Mapping[str, Sequence[float]]) -> Tensor | None:
    if rule == SUM:
        return stacked.sum(0)
    if rule == FIRST:
        return stacked[0]
    return evidence.combined(stacked, weights[rule]) if rule in weights else None


def fitting_rules(
    whole: Tensor,
    values: Sequence[Tensor],
    weights: Mapping[str, Sequence[float]],
    *,
    among: Sequence[str] | None,
    limit: float,
) -> list[str]:
    """Return the rules that make ``whole`` from the micro-batches' values, the likeliest first."""
    if among is None:
        among = [SUM, *weights] if whole.is_floating_point() else [SUM, FIRST]
    stacked = torch.stack(list(values)).double()
    errors = {}
    for rule in among:
        merged = _merged(rule, stacked, weights)
        if merged is not None:
            errors[rule] = evidence.distance(merged, whole.double())
    if errors.get(OWN_DIVISOR, torch.inf) <= limit:
        return [OWN_DIVISOR]
    noise = min(limit, 10 * min(errors.values(), default=0) + _NOISE)
    rules = [rule for rule, error in errors.items() if error <= noise]
    # Every mean fits a constant.
    is_constant = ROWS in rules and SUM not in rules and bool((stacked == stacked[0]).all())
    return [ROWS] if is_constant else rules


def all_agree(
    rules: Sequence[str], values: Sequence[Tensor], weights: Mapping[str, Sequence[float]]
) -> bool:
    """Return whether it makes no difference which of the rules merges these values."""
    stacked = torch.stack(migrate_tensors([value.detach() for value in values], CPU)).double()
    first, *others = [_merged(rule, stacked, weights) for rule in rules]
    if first is None:
        return False
    return all(other is not None and evidence.distance(other, first) <= _NOISE for other in others)


def guess(values: Sequence[Tensor], pieces: Sequence[Piece]) -> tuple[str, Sequence[Any]]:
    """Return how to combine values that no trial has seen, and with which weights."""
    if divisors := own_divisors(values, pieces):
        return "mean", divisors
    is_divided_already = pieces[0].arguments.get("kwargs['num_items_in_batch']") is not None
    if is_divided_already or not values[0].is_floating_point():
        return "sum", ()
    if all(len(piece.mean_losses) == 1 for piece in pieces):
        return "mean", [piece.mean_losses[0].divisor() for piece in pieces]
    return "mean", [piece.rows for piece in pieces]
