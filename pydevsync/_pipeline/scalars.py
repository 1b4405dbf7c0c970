"""Finds how a value that each micro-batch has reduced over its rows makes up the whole call's.

A *rule* is a sum, or a mean with some weights, and is known by its name. Several rules may fit the
first call, as rows and labels do until a batch is padded. So all are kept, and a call on which they
differ is checked anew.

``pieces`` are the micro-batches' values of one output, and a rule's ``shares`` are the factors by
which it multiplies them before they are added.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _tree
from pydevsync._backends import CPU
from pydevsync._batches.comparison import relative_error
from pydevsync._batches.merging import Reduction
from pydevsync._batches.split_rules import Arguments
from pydevsync._batches.trial import IGNORE_INDEX
from pydevsync._migration import migrate_tensors
from pydevsync._pipeline.means import Mean, indices_used_by
from pydevsync._pipeline.options import CALLER
from pydevsync._pipeline.running import MicroBatchResult

# The two rules that are no means. ``Reduction`` has operations of the same names.
SUM = "sum"
FIRST = "first"
# The mean by rows.
ROWS = "rows"
# The mean of an output that is itself a cross-entropy, by the divisor of that one.
OWN_DIVISOR = "own divisor"

# Two results that are this close count as one.
_ROUNDING = 1e-6

# For each rule that is a mean, the weight of each micro-batch.
WeightsByRule = Mapping[str, Sequence[float]]


class AmbiguousReduction(Exception):
    """The rules that have fitted the output at ``path`` so far differ for this call."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path


class WeightSource(NamedTuple):
    """What the weight of one micro-batch in a mean may come from."""

    rows: int
    arguments: Arguments
    means: Sequence[Mean]

    def weight_functions(self) -> dict[str, Callable[[], Tensor]]:
        """Return a function that computes the micro-batch's weight, for each possible mean."""
        functions: dict[str, Callable[[], Tensor]] = {
            ROWS: lambda: torch.tensor(self.rows, device=CPU)
        }
        for index, mean in enumerate(self.means):
            functions[_divisor_rule(index)] = mean.compute_divisor
        # A kernel that we do not see into may divide by the count of labels or of a mask's ones.
        for path, tensor in self._integer_tensors().items():
            shifted = tensor[..., 1:]
            functions[f"labels in {path}"] = functools.partial(_count_labels, tensor)
            functions[f"shifted labels in {path}"] = functools.partial(_count_labels, shifted)
            functions[f"mask {path}"] = tensor.count_nonzero
        return functions

    def cross_entropies(self) -> list[Mean]:
        return [mean for mean in self.means if mean.is_cross_entropy]

    def _integer_tensors(self) -> dict[str, Tensor]:
        """Return the arguments that may be labels or masks, by their paths."""
        tensors = {}
        for path, value in self.arguments.items():
            leaves, tree_spec = _tree.flatten(value, CALLER, path)
            for index, leaf in enumerate(leaves):
                if not (isinstance(leaf, Tensor) and leaf.layout == torch.strided):
                    continue
                if leaf.dim() > 0 and not (leaf.is_floating_point() or leaf.is_complex()):
                    tensors[path + _tree.path_of(tree_spec, index)] = leaf.detach()
        return tensors


def _divisor_rule(index: int) -> str:
    """Return the name of the mean by the divisor of a micro-batch's division with this index."""
    return f"divisor {index}"


def _count_labels(tensor: Tensor) -> Tensor:
    return (tensor.long() != IGNORE_INDEX).sum()


def weight_sources(
    rows: Sequence[int], chunks: Sequence[Arguments], results: Sequence[MicroBatchResult]
) -> list[WeightSource]:
    """Return the source of each micro-batch that has run."""
    return [
        WeightSource(count, chunk, result.means)
        for count, chunk, result in zip(rows, chunks, results, strict=True)
    ]


def read_weights(
    sources: Sequence[WeightSource], rules: Collection[str] | None = None
) -> WeightsByRule:
    """Return the weights under these rules, or under all. The host waits for them.

    A rule is left out if it is no mean, or if some micro-batch has no weight for it.
    """
    functions_by_source = [source.weight_functions() for source in sources]
    if rules is None:
        rules = functions_by_source[0].keys()
    weights = {
        rule: [functions[rule]() for functions in functions_by_source]
        for rule in rules
        if all(rule in functions for functions in functions_by_source)
    }
    on_host = migrate_tensors(weights, CPU)
    return {rule: [weight.item() for weight in tensors] for rule, tensors in on_host.items()}


def own_divisors(pieces: Sequence[Tensor], sources: Sequence[WeightSource]) -> list[Tensor] | None:
    """Return the divisors, if each piece is itself a cross-entropy of its micro-batch."""
    divisors = []
    for piece, source in zip(pieces, sources, strict=True):
        matches = [mean for mean in source.cross_entropies() if mean.is_unchanged_result(piece)]
        if not matches:
            return None
        divisors.append(matches[0].compute_divisor())
    return divisors


def fitting_rules(
    whole: Tensor,
    pieces: Sequence[Tensor],
    weights: WeightsByRule,
    *,
    candidates: Sequence[str] | None,
    tolerance: float,
) -> list[str]:
    """Return the rules that make ``whole`` from the pieces.

    Args:
        candidates: The rules that have fitted earlier calls, or None to try all.
    """
    if candidates is None:
        candidates = [SUM, *weights] if whole.is_floating_point() else [SUM, FIRST]
    errors = {}
    for rule in candidates:
        shares = _shares(rule, weights, len(pieces))
        if shares is not None:
            errors[rule] = relative_error(_weighted_sum(pieces, shares), whole.double())
    if errors.get(OWN_DIVISOR, math.inf) <= tolerance:
        return [OWN_DIVISOR]
    # A rule that is far less exact than the best is wrong, even within the tolerance.
    least_error = min(errors.values(), default=0)
    error_limit = min(tolerance, 10 * least_error + _ROUNDING)
    return [rule for rule, error in errors.items() if error <= error_limit]


def _shares(rule: str, weights: WeightsByRule, count: int) -> Sequence[float] | None:
    """Return the factor of each of ``count`` pieces, or None if this call lacks the rule."""
    if rule == SUM:
        return [1] * count
    if rule == FIRST:
        return [1] + [0] * (count - 1)
    if rule not in weights:
        return None
    total = sum(weights[rule])
    return [weight / total if total != 0 else math.nan for weight in weights[rule]]


def _weighted_sum(pieces: Sequence[Tensor], shares: Sequence[float]) -> Tensor:
    """Return the sum in float64. A piece with the share 0 may even be NaN."""
    pairs = zip(pieces, shares, strict=True)
    return torch.stack([piece.double() * share for piece, share in pairs if share != 0]).sum(0)


class ReductionChooser:
    """Chooses the reduction of each output of one call whose shape does not follow the rows.

    Args:
        rules: By its path, those that have fitted each output in the checks.
        can_check_again: Whether a check of this very call could still tell more.
    """

    def __init__(
        self,
        rules: Mapping[str, Sequence[str]],
        sources: Sequence[WeightSource],
        *,
        can_check_again: bool,
    ) -> None:
        self._rules = rules
        self._sources = sources
        self._can_check_again = can_check_again

    def __call__(self, path: str, pieces: Sequence[Tensor]) -> Reduction:
        """Return the reduction of the output at a path.

        Raises:
            AmbiguousReduction: Its rules give different results or gradients for this call.
        """
        rules = self._rules.get(path)
        if rules is None or OWN_DIVISOR in rules:
            return self._guess(pieces)
        # A sum needs no weights, so the host does not wait for it.
        weights = {} if list(rules) == [SUM] else read_weights(self._sources, rules)
        rule = self._choose_rule(path, rules, pieces, weights)
        if rule in (SUM, FIRST):
            return Reduction(rule, weights=(), pieces=pieces)
        # A mean over nothing is 0 / 0, whose gradient is NaN even where it is multiplied by 0.
        safe_pieces = [
            piece if weight != 0 else piece.detach()
            for piece, weight in zip(pieces, weights[rule], strict=True)
        ]
        return Reduction("mean", weights[rule], safe_pieces)

    def _guess(self, pieces: Sequence[Tensor]) -> Reduction:
        """Return the reduction of a cross-entropy as it is, or the likeliest of another output."""
        sources = self._sources
        divisors = own_divisors(pieces, sources)
        if divisors is not None:
            return Reduction("mean", divisors, pieces)
        # transformers' Trainer passes the whole batch's count of labels, and the model divides.
        is_divided_already = sources[0].arguments.get("kwargs['num_items_in_batch']") is not None
        if is_divided_already or not pieces[0].is_floating_point():
            return Reduction("sum", weights=(), pieces=pieces)
        losses_by_source = [source.cross_entropies() for source in sources]
        if all(len(losses) == 1 for losses in losses_by_source):
            divisors = [loss.compute_divisor() for (loss,) in losses_by_source]
            return Reduction("mean", divisors, pieces)
        return Reduction("mean", [source.rows for source in sources], pieces)

    def _choose_rule(
        self, path: str, rules: Sequence[str], pieces: Sequence[Tensor], weights: WeightsByRule
    ) -> str:
        """Return the first rule if all are as good for this call, or else the one that must be."""
        shares_or_none = [_shares(rule, weights, len(pieces)) for rule in rules]
        all_shares = [shares for shares in shares_or_none if shares is not None]
        has_every_rule = len(all_shares) == len(rules)
        if has_every_rule and _are_alike([torch.tensor(shares) for shares in all_shares]):
            return rules[0]

        on_host = migrate_tensors([piece.detach() for piece in pieces], CPU)
        results = [_weighted_sum(on_host, shares) for shares in all_shares]
        # The means by the divisors that the output's autograd graph leads to.
        used_indices = indices_used_by(pieces[0], self._sources[0].means)
        used_rules = [_divisor_rule(index) for index in used_indices]
        is_constant = not used_rules and SUM not in rules and _are_alike(on_host)
        # Equal results do not mean equal gradients, as when a head starts at zero.
        are_gradients_alike = is_constant or not pieces[0].requires_grad
        if has_every_rule and _are_alike(results) and are_gradients_alike:
            return rules[0]

        if used_rules and not self._can_check_again:
            likely_rules = [rule for rule in rules if rule == SUM or rule in used_rules]
            if 0 < len(likely_rules) < len(rules):
                return self._choose_rule(path, likely_rules, pieces, weights)
        raise AmbiguousReduction(path)


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    """Return whether all tensors are equal but for rounding."""
    first, *others = tensors
    return all(relative_error(other.double(), first.double()) <= _ROUNDING for other in others)
