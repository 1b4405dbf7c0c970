"""Checks the keywords that every loss takes, and makes its one ``LossOptions`` of them."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from pydevsync._backends.interface import Inplace, LossOptions
from pydevsync._devices import DeviceLike, resolve_device
from pydevsync._errors import describe

# The built-in types come first, since asking an abstract class is slow.
_NUMBER = (float, int, Real)
_INTEGER = (int, Integral)


def refusal(caller: str, name: str, value: object, expected: str) -> ValueError:
    """Return the error for a keyword whose value is not as ``expected``."""
    shown = describe(value) if isinstance(value, Tensor) else repr(value)
    return ValueError(f"{caller}: {name} is {shown}, but must be {expected}.")


def _check_normalizer(caller: str, normalizer: object, reduction: str) -> None:
    if reduction != "mean":
        expected = "'mean' when a normalizer is given, as it replaces that divisor"
        raise refusal(caller, "reduction", reduction, expected)
    is_tensor = isinstance(normalizer, Tensor) and normalizer.numel() == 1
    if not (is_tensor or isinstance(normalizer, _NUMBER)):
        raise refusal(caller, "normalizer", normalizer, "a number, or a tensor that holds one")


def _check_scale_and_cap(
    caller: str, logit_scale: float, softcap: float | None, *, prefix: str = ""
) -> None:
    """Check the student's two keywords, or with a ``prefix`` the teacher's."""
    if not (isinstance(logit_scale, _NUMBER) and -math.inf < logit_scale < math.inf):
        expected = "a finite number; to learn a scale, multiply the logits by it"
        raise refusal(caller, f"{prefix}logit_scale", logit_scale, expected)
    if softcap is not None and not (isinstance(softcap, _NUMBER) and 0 < softcap < math.inf):
        raise refusal(caller, f"{prefix}softcap", softcap, "a finite number above 0, or None")


def loss_options(
    caller: str,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    class_dim: int,
    inplace: Inplace,
    shift: bool,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    normalizer: Tensor | float | None,
    output_dtype: torch.dtype | None,
    output_device: DeviceLike | None,
) -> LossOptions:
    """Return the options of one call. The normalizer is checked here, but travels as an operand.

    Raises:
        ValueError: A keyword has a value that it cannot have.
    """
    if reduction not in ("mean", "sum", "none"):
        raise refusal(caller, "reduction", reduction, "'mean', 'sum' or 'none'")
    if not (isinstance(ignore_index, _INTEGER) and -(2**63) <= ignore_index < 2**63):
        raise refusal(caller, "ignore_index", ignore_index, "a 64-bit integer")
    if not (isinstance(label_smoothing, _NUMBER) and 0 <= label_smoothing <= 1):
        raise refusal(caller, "label_smoothing", label_smoothing, "a number between 0.0 and 1.0")
    if not isinstance(inplace, str):
        inplace = bool(inplace)
    elif inplace != "forward":
        raise refusal(caller, "inplace", inplace, "False, True or 'forward'")
    if not isinstance(shift, bool):
        raise refusal(caller, "shift", shift, "True or False")
    _check_scale_and_cap(caller, logit_scale, softcap)
    if not (isinstance(z_loss, _NUMBER) and 0 <= z_loss < math.inf):
        raise refusal(caller, "z_loss", z_loss, "a finite number, 0 or above")
    if output_dtype is not None and not (
        isinstance(output_dtype, torch.dtype) and output_dtype.is_floating_point
    ):
        raise refusal(caller, "output_dtype", output_dtype, "a floating dtype, or None")
    device = None
    if output_device is not None:
        device = resolve_device(output_device, caller, "output_device")
    if normalizer is not None:
        _check_normalizer(caller, normalizer, reduction)
    return LossOptions(
        caller=caller,
        ignore_index=int(ignore_index),
        reduction=reduction,
        label_smoothing=float(label_smoothing),
        logit_scale=float(logit_scale),
        softcap=0.0 if softcap is None else float(softcap),
        z_loss=float(z_loss),
        class_dim=class_dim,
        shift=shift,
        inplace=inplace,
        output_dtype=output_dtype,
        output_device=device,
    )


def tempered_options(
    caller: str,
    *,
    temperature: float,
    logit_scale: float,
    softcap: float | None,
    output_device: DeviceLike | None,
    ignore_index: int = -100,
    shift: bool = False,
    reduction: str = "none",
    normalizer: Tensor | float | None = None,
    beta: float = 0.0,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
) -> LossOptions:
    """Return the options of the token statistics or of a divergence.

    Dividing the logits after their cap is the same as dividing both their scale and their cap. So
    the temperature is folded into those two here, and the kernels never see it.

    Raises:
        ValueError: A keyword has a value that it cannot have.
    """
    if not (isinstance(temperature, _NUMBER) and 0 < temperature < math.inf):
        raise refusal(caller, "temperature", temperature, "a finite number above 0")
    if not (isinstance(beta, _NUMBER) and 0 <= beta <= 1):
        raise refusal(caller, "beta", beta, "a number between 0.0 and 1.0")
    _check_scale_and_cap(caller, teacher_logit_scale, teacher_softcap, prefix="teacher_")
    options = loss_options(
        caller,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=0.0,
        class_dim=-1,
        inplace=False,
        shift=shift,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=0.0,
        normalizer=normalizer,
        output_dtype=None,
        output_device=output_device,
    )
    temperature = float(temperature)
    teacher_softcap = 0.0 if teacher_softcap is None else float(teacher_softcap)
    return options._replace(
        logit_scale=options.logit_scale / temperature,
        softcap=options.softcap / temperature,
        beta=float(beta),
        teacher_logit_scale=float(teacher_logit_scale) / temperature,
        teacher_softcap=teacher_softcap / temperature,
    )
