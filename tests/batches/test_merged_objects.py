"""Outputs that are objects: torch's distributions, and containers with attributes."""

import pytest
import torch
from torch.distributions import (
    AffineTransform,
    Categorical,
    Independent,
    MultivariateNormal,
    Normal,
    TanhTransform,
    TransformedDistribution,
)

from support.trials import TOLERANCES, in_float64, wrap

pytestmark = pytest.mark.filterwarnings("error::pydevsync.DeviceWarning")


def squashed(mean):
    transforms = [TanhTransform(cache_size=1), AffineTransform(mean.detach() * 0, 2.0)]
    return TransformedDistribution(Normal(mean, 1.0), transforms)


DISTRIBUTIONS = {
    "Normal": lambda mean: Normal(mean, 1.0),
    "Independent": lambda mean: Independent(Normal(mean, mean.exp()), 1),
    "Categorical": lambda mean: Categorical(logits=mean),
    "MultivariateNormal": lambda mean: MultivariateNormal(mean, torch.eye(4).to(mean)),
    "transformed": squashed,
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_is_merged(devices, name):
    wrapped = wrap(devices, lambda layer, x: {"policy": DISTRIBUTIONS[name](layer(x))})
    x = torch.randn(8, 4)
    actual = wrapped(x)["policy"]
    expected = in_float64(wrapped.module, x)["policy"]
    assert (type(actual), actual.batch_shape) == (type(expected), expected.batch_shape)
    value = expected.sample()
    scores = actual.log_prob(value.to(devices[0], torch.float32))
    assert scores.requires_grad
    torch.testing.assert_close(scores, expected.log_prob(value), **TOLERANCES | {"atol": 1e-3})


def test_an_attribute_without_arrays_comes_from_the_first_chunk(devices):
    class Result(dict):
        pass

    def with_attribute(layer, x):
        result = Result(rows=layer(x))
        result.first_value = x[0, 0].item()
        return result

    x = torch.randn(8, 4)
    assert wrap(devices, with_attribute)(x).first_value == x[0, 0].item()
