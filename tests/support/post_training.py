"""The float64 references of the token statistics and the divergences, by their definitions."""

import math

import torch
import torch.nn.functional as F

from support.numerics import assert_near, exact

FIELDS = ("log_prob", "entropy", "logsumexp", "mean_logit", "log_sum_squares", "argmax")
BETAS = [0.0, 1.0, 0.3]


def tempered(logits, logit_scale, softcap, temperature):
    """Return the logits after the scale, the cap and the temperature."""
    z = logits * logit_scale
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return z / temperature


def exact_statistics(
    logits,
    target,
    *,
    fields=FIELDS,
    temperature=1.0,
    ignore_index=-100,
    shift=False,
    logit_scale=1.0,
    softcap=None,
):
    """Return each of ``fields`` by its name, for float64 CPU logits."""
    target = target.cpu()
    if shift:
        target = F.pad(target, (0, 1), value=ignore_index)[..., 1:]
    counted = target != ignore_index
    z = tempered(logits, logit_scale, softcap, temperature)
    log_p = z.log_softmax(-1)
    labels = target.where(counted, 0).unsqueeze(-1)
    definitions = {
        "log_prob": lambda: log_p.gather(-1, labels).squeeze(-1),
        "entropy": lambda: -(log_p.exp() * log_p.clamp(min=-1e6)).sum(-1),
        "logsumexp": lambda: z.logsumexp(-1),
        "mean_logit": lambda: z.mean(-1),
        "log_sum_squares": lambda: (2 * log_p).logsumexp(-1),
        "argmax": lambda: z.argmax(-1),
    }
    return {name: definitions[name]().where(counted, 0) for name in fields}


def exact_kl(log_a, log_b):
    """Return KL(a, b) for each row of log-probabilities."""
    return (log_a.exp() * (log_a - log_b).where(log_a > -math.inf, 0)).sum(-1)


def exact_divergence(
    logits,
    teacher,
    *,
    beta=0.0,
    temperature=1.0,
    mask=None,
    reduction="mean",
    normalizer=None,
    logit_scale=1.0,
    softcap=None,
    teacher_logit_scale=1.0,
    teacher_softcap=None,
):
    """Return what pydevsync.divergence should give, for a student's float64 CPU logits."""
    teacher = teacher.detach().cpu().double()
    log_p = tempered(logits, logit_scale, softcap, temperature).log_softmax(-1)
    log_q = tempered(teacher, teacher_logit_scale, teacher_softcap, temperature).log_softmax(-1)
    if beta == 0:
        rows = exact_kl(log_q, log_p)
    elif beta == 1:
        rows = exact_kl(log_p, log_q)
    else:
        log_m = (beta * log_q.exp() + (1 - beta) * log_p.exp() + 1e-300).log()
        rows = beta * exact_kl(log_q, log_m) + (1 - beta) * exact_kl(log_p, log_m)
    mask = torch.ones(rows.shape, dtype=torch.bool) if mask is None else mask.cpu().bool()
    rows = rows.where(mask, 0)
    if reduction == "none":
        return rows
    if reduction == "sum":
        return rows.sum()
    return rows.sum() / (mask.sum() if normalizer is None else float(normalizer))


def exact_linear(features, weight, bias=None):
    """Return a layer's output by a float64 product, which shares no rounding with ours."""
    return F.linear(exact(features), exact(weight), None if bias is None else exact(bias)).detach()


def compare_statistics(actual, expected, fields, *, slack=1.0):
    """Compare the fields, and send the same random gradient back through both.

    The first of several tokens gets a gradient of 0, as under a mask.
    """
    total = 0
    expected_total = 0
    for name in FIELDS:
        value = getattr(actual, name)
        if name not in fields:
            assert value is None
        elif name == "argmax":
            torch.testing.assert_close(value.cpu(), expected[name])
        else:
            assert_near(value, expected[name], slack=slack, floor=1.0)
            grad_output = torch.randn(value.shape)
            grad_output.view(-1)[:1] = 0 if grad_output.numel() > 1 else 1
            total = total + (value * grad_output.to(value.device)).sum()
            expected_total = expected_total + (expected[name] * grad_output).sum()
    if isinstance(total, torch.Tensor):
        total.backward()
        expected_total.backward()


def labels_for(shape, classes):
    """Return labels of which about a third are ignored. The last is the last class."""
    labels = torch.randint(classes, shape)
    labels[torch.rand(shape) < 0.3] = -100
    labels.view(-1)[-1:] = classes - 1
    return labels
