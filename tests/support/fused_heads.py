"""What the tests of the fused head in transformers share."""

import contextlib
from unittest import mock

import torch

from pydevsync._integrations.transformers import interception
from pydevsync._loss import chunks
from pydevsync._loss.lazy import logits as lazy_logits
from support.models import VOCABULARY, gradients

NEAR = {"rtol": 1e-4, "atol": 1e-5}


@contextlib.contextmanager
def counting_products():
    """Yield counters of the fused head's products, and of those that build lazy logits."""
    with (
        mock.patch.object(chunks, "write_logits", _counted(chunks.write_logits)) as fused,
        mock.patch.object(lazy_logits, "_linear", _counted(lazy_logits._linear)) as built,
    ):
        yield fused, built


def _counted(function):
    """Return a wrapper that counts its ``calls``. Unlike a Mock, it keeps no argument alive."""

    def counted(*args):
        counted.calls += 1
        return function(*args)

    counted.calls = 0
    return counted


@contextlib.contextmanager
def staying_fused():
    """Assert that the block takes a fused loss, and builds no logits."""
    with counting_products() as (fused, built):
        yield
    assert fused.calls
    assert not built.calls


@contextlib.contextmanager
def taking_our_loss():
    """Assert that a patched model takes its loss from us in the block, fused or not."""
    calls = []  # torch.compile can trace an append without a graph break.

    def recorded(function):
        def record(*args, **kwargs):
            calls.append(None)
            return function(*args, **kwargs)

        return record

    with mock.patch.multiple(
        interception,
        cross_entropy=recorded(interception.cross_entropy),
        fused_cross_entropy=recorded(interception.fused_cross_entropy),
    ):
        yield
    assert calls


def assert_same_step(loss, model, expected, reference):
    """Run both backward passes, and compare the losses and every gradient."""
    loss.backward()
    expected.backward()
    torch.testing.assert_close(loss.cpu(), expected, **NEAR)
    torch.testing.assert_close(gradients(model), gradients(reference), **NEAR)


def own_loss(logits, labels):
    """Return the loss as a training loop would take it from the logits."""
    scored = logits[:, :-1].reshape(-1, VOCABULARY)
    return torch.nn.functional.cross_entropy(scored, labels[:, 1:].flatten().to(logits.device))


def smoothed_loss(output, labels):
    """Return the loss as Trainer takes it when it smooths the labels."""
    from transformers.trainer_pt_utils import LabelSmoother

    return LabelSmoother(0.1)(output, labels.to(output.logits.device), shift_labels=True)
