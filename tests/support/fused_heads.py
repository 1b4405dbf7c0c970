"""What the tests of the fused head in transformers share."""

import contextlib
from unittest import mock

import torch

from pydevsync._loss import chunks
from pydevsync._loss.lazy import logits as lazy_logits
from support.models import VOCABULARY, gradients

NEAR = {"rtol": 1e-4, "atol": 1e-5}


@contextlib.contextmanager
def counting_products():
    """Yields the mocks of the fused head's product, and of the one that builds lazy logits."""
    with (
        mock.patch.object(chunks, "write_logits", _counted(chunks.write_logits)) as fused,
        mock.patch.object(lazy_logits, "_linear", _counted(lazy_logits._linear)) as built,
    ):
        yield fused, built


def _counted(function):
    """Unlike a Mock, it keeps no argument alive."""

    def counted(*args):
        counted.calls += 1
        return function(*args)

    counted.calls = 0
    return counted


@contextlib.contextmanager
def staying_fused():
    """The block takes a fused loss, and builds no logits."""
    with counting_products() as (fused, built):
        yield
    assert fused.calls
    assert not built.calls


def assert_same_step(loss, model, expected, reference):
    loss.backward()
    expected.backward()
    torch.testing.assert_close(loss.cpu(), expected, **NEAR)
    torch.testing.assert_close(gradients(model), gradients(reference), **NEAR)


def own_loss(logits, labels):
    """The loss of a training loop that takes it itself."""
    scored = logits[:, :-1].reshape(-1, VOCABULARY)
    return torch.nn.functional.cross_entropy(scored, labels[:, 1:].flatten().to(logits.device))


def smoothed_loss(output, labels):
    from transformers.trainer_pt_utils import LabelSmoother

    return LabelSmoother(0.1)(output, labels.to(output.logits.device), shift_labels=True)
