"""An objective that has only a reference in torch works with every source and group."""

import pytest
import torch
import torch.nn.functional as F

from pydevsync._backends import formulas
from pydevsync._loss import pipeline
from pydevsync._loss.groups import LocalGroup
from pydevsync._loss.linear_head import LinearHead
from pydevsync._loss.objectives import BlockResult, Objective
from pydevsync._loss.options import tempered_options
from pydevsync._loss.sources import Logits
from pydevsync._loss.validation import check_token_labels
from support.numerics import assert_near, backward_both, exact, leaf

LABELS = torch.tensor([3, -100, 0, 6, 2])


class Brier(Objective):
    """The squared distance between the softmax and the label."""

    def check(self, logits, target, options):
        check_token_labels(target, logits, options)

    def reference(self, slices, weight, options):
        (rows,) = slices
        is_counted = rows.target != options.ignore_index
        one_hot = F.one_hot(rows.target.where(is_counted, 0), rows.total_classes)
        probabilities = formulas.transform(rows.logits, options).softmax(-1)
        losses = (probabilities - one_hot).square().sum(-1).where(is_counted, 0)
        loss, divisor = formulas.reduce_losses(losses, rows.target, None, options)
        return BlockResult((loss,), divisor)


def stored_logits(features, weight):
    return [Logits(F.linear(features, weight))], LocalGroup()


def shards_of_the_batch(features, weight):
    return [Logits(shard) for shard in F.linear(features, weight).split(2)], LocalGroup(dim=0)


def linear_head(features, weight):
    return [LinearHead(features, weight, bias=None)], LocalGroup()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("sources_and_group", [stored_logits, shards_of_the_batch, linear_head])
def test_a_reference_is_all_that_an_objective_needs(sources_and_group, reduction):
    features, weight = leaf(5, 4, spread=1), leaf(7, 4, spread=1)
    exact_features, exact_weight = exact(features), exact(weight)
    sources, group = sources_and_group(features, weight)
    options = tempered_options(
        "brier",
        reduction=reduction,
        temperature=2.0,
        logit_scale=1.0,
        softcap=None,
        output_device=None,
    )

    (loss,) = pipeline.run(
        Brier(), sources, group, target=LABELS, weight=None, normalizer=None, options=options
    )

    probabilities = (F.linear(exact_features, exact_weight) / 2).softmax(-1)
    losses = (probabilities - F.one_hot(LABELS.clamp(min=0), 7)).square().sum(-1) * (LABELS >= 0)
    expected = {"mean": losses.sum() / 4, "sum": losses.sum(), "none": losses}[reduction]
    backward_both(loss, expected)
    assert_near(loss, expected)
    assert_near(features.grad, exact_features.grad, slack=4)
    assert_near(weight.grad, exact_weight.grad, slack=4)
