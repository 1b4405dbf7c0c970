"""``token_statistics`` and ``linear_token_statistics``: log-probabilities, entropies and more."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pydevsync._backends.interface import TOKEN_FIELDS, LossOptions
from pydevsync._devices import DeviceLike
from pydevsync._loss import pipeline
from pydevsync._loss.groups import LocalGroup
from pydevsync._loss.linear import check_skip_ignored
from pydevsync._loss.linear_head import LinearHead
from pydevsync._loss.objectives import TokenFields
from pydevsync._loss.options import refusal, tempered_options
from pydevsync._loss.sources import Logits, Source


class TokenStatistics(NamedTuple):
    """The statistics of each token. A field that was not asked for is None."""

    log_prob: Tensor | None = None
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    mean_logit: Tensor | None = None
    log_sum_squares: Tensor | None = None
    argmax: Tensor | None = None


def _normalize_fields(caller: str, fields: object) -> tuple[str, ...]:
    """Check the fields that are asked for, and return each once, in the order of the result."""
    names = (fields,) if isinstance(fields, str) else fields
    choices = ", ".join(TOKEN_FIELDS)
    if not isinstance(names, (tuple, list, set, frozenset)) or not names:
        raise refusal(caller, "fields", fields, f"one or more of {choices}")
    for name in names:
        if not isinstance(name, str) or name not in TOKEN_FIELDS:
            raise ValueError(f"{caller}: {name!r} is no field. The fields are {choices}.")
    return tuple(name for name in TOKEN_FIELDS if name in names)


def compute_statistics(
    source: Source, target: Tensor, fields: Sequence[str], options: LossOptions
) -> TokenStatistics:
    """Return the statistics of a source's logits."""
    fields = _normalize_fields(options.caller, fields)
    all_statistics = "mean_logit" in fields or "log_sum_squares" in fields
    outputs = pipeline.run(
        TokenFields(fields),
        [source],
        LocalGroup(),
        target=target,
        weight=None,
        normalizer=None,
        options=options._replace(all_statistics=all_statistics),
    )
    return TokenStatistics(**dict(zip(fields, outputs, strict=True)))


def token_statistics(
    input: Tensor,
    target: Tensor,
    *,
    fields: Sequence[str] = ("log_prob",),
    temperature: float = 1.0,
    ignore_index: int = -100,
    shift: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    output_device: DeviceLike | None = None,
) -> TokenStatistics:
    """Return statistics of each token's logits, from one read of them.

    With z the logits after the scale, the cap and the temperature, and p their softmax, the fields
    are ``log_prob`` (log p of the label), ``entropy``, ``logsumexp``, ``mean_logit`` (the mean of
    z), ``log_sum_squares`` (the log of the sum of p squared) and ``argmax`` (the first maximum).
    All but the last are differentiable, and are float32, or float64 for such logits.

    The result is a named tuple, in which a field that was not asked for is None. The others have
    the shape of the target, are on the device of the logits, and hold 0 for an ignored token.

    Args:
        input: Logits, as (..., classes). They never travel.
        target: Labels (...), on any device.
        fields: The names of the statistics that are wanted.
        temperature: Divides the logits, after the cap.
        ignore_index: The label of the tokens that are ignored.
        shift: Score position t against target t + 1. The last position counts as ignored.
        logit_scale: Multiplies the logits first.
        softcap: Then replaces each logit z by ``softcap * tanh(z / softcap)``.
        output_device: Where to put the results.

    Raises:
        IndexError: A label on the CPU is out of range. On an accelerator it gives NaN.
        ValueError, TypeError: A shape, dtype or option is wrong. Nothing has been computed.
    """
    options = tempered_options(
        "token_statistics",
        temperature=temperature,
        ignore_index=ignore_index,
        shift=shift,
        logit_scale=logit_scale,
        softcap=softcap,
        output_device=output_device,
    )
    return compute_statistics(Logits(input), target, fields, options)


def linear_token_statistics(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    skip_ignored: bool | None = None,
    fields: Sequence[str] = ("log_prob",),
    temperature: float = 1.0,
    ignore_index: int = -100,
    shift: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    output_device: DeviceLike | None = None,
) -> TokenStatistics:
    """Return :func:`token_statistics` of a linear layer's output, without holding that output.

    The work is done on the weight's device, in chunks of tokens, and the other operands go there.
    The products of 16-bit operands are kept in float32. Backward makes each chunk again.

    Args:
        input: (..., features).
        linear_weight: (classes, features): a plain tensor, not quantized, sharded or offloaded.
        skip_ignored: As for :func:`linear_cross_entropy`.
    """
    caller = "linear_token_statistics"
    check_skip_ignored(caller, skip_ignored)
    options = tempered_options(
        caller,
        temperature=temperature,
        ignore_index=ignore_index,
        shift=shift,
        logit_scale=logit_scale,
        softcap=softcap,
        output_device=output_device,
    )
    head = LinearHead(
        input, linear_weight, linear_bias, skip_ignored=skip_ignored, wide_products=True
    )
    return compute_statistics(head, target, fields, options)
