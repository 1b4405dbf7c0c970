"""The options that every loss takes: their checks, and the last steps that they ask for."""

import math
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync._backends.interface import RowSpec
from pydevsync._devices import DeviceLike, resolve_device
from pydevsync._errors import describe
from pydevsync._transport.links import move


class Options(NamedTuple):
    who: str  # the function that errors name
    ignore_index: int
    reduction: str
    label_smoothing: float
    shift: bool
    logit_scale: float
    softcap: float | None
    z_loss: float
    normalizer: Tensor | float | None
    output_dtype: torch.dtype | None
    output_device: DeviceLike | None

    def kernel_reduction(self) -> str:
        return self.reduction if self.normalizer is None else "sum"

    def spec(self, total_classes: int, first_class: int = 0) -> RowSpec:
        return RowSpec(
            first_class,
            total_classes,
            int(self.ignore_index),
            float(self.label_smoothing),
            float(self.logit_scale),
            float(self.softcap or 0),
        )


def _is_number(value: object) -> bool:
    return isinstance(value, (float, int, Real))


def check_options(options: Options) -> None:
    def refuse(name: str, wanted: str) -> ValueError:
        value = getattr(options, name)
        shown = describe(value) if isinstance(value, Tensor) else repr(value)
        return ValueError(f"{options.who}: {name} is {shown}, but must be {wanted}.")

    if options.reduction not in ("mean", "sum", "none"):
        raise refuse("reduction", "'mean', 'sum' or 'none'")
    ignored = options.ignore_index
    if not (isinstance(ignored, (int, Integral)) and -(2**63) <= ignored < 2**63):
        raise refuse("ignore_index", "a 64-bit integer")
    if not (_is_number(options.label_smoothing) and 0 <= options.label_smoothing <= 1):
        raise refuse("label_smoothing", "a number between 0.0 and 1.0")
    if not isinstance(options.shift, bool):
        raise refuse("shift", "True or False")
    if not (_is_number(options.logit_scale) and -math.inf < options.logit_scale < math.inf):
        raise refuse("logit_scale", "a finite number; to learn a scale, multiply the logits by it")
    softcap = options.softcap
    if softcap is not None and not (_is_number(softcap) and 0 < softcap < math.inf):
        raise refuse("softcap", "a finite number above 0, or None")
    if not (_is_number(options.z_loss) and 0 <= options.z_loss < math.inf):
        raise refuse("z_loss", "a finite number, 0 or above")
    dtype = options.output_dtype
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise refuse("output_dtype", "a floating dtype, or None")
    if options.output_device is not None:
        resolve_device(options.output_device, options.who, "output_device")

    normalizer = options.normalizer
    if normalizer is None:
        return
    if options.reduction != "mean":
        raise refuse("reduction", "'mean' when a normalizer is given, as it replaces that divisor")
    is_tensor = isinstance(normalizer, Tensor) and normalizer.numel() == 1
    if not (is_tensor or _is_number(normalizer)):
        raise refuse("normalizer", "a number, or a tensor that holds one")


def deliver(loss: Tensor, dtype: torch.dtype, options: Options) -> Tensor:
    """Apply the normalizer to a loss of the wide dtype, then give it its dtype and device."""
    normalizer = options.normalizer
    if isinstance(normalizer, Tensor):
        normalizer = normalizer.reshape(())
        # Any device takes a 0-dim CPU tensor as a number.
        on_hand = normalizer if normalizer.is_cpu else move(normalizer, loss.device)
        loss = loss / on_hand.to(loss.dtype)
    elif normalizer is not None:
        loss = loss / float(normalizer)
    dtype = options.output_dtype or dtype
    if loss.dtype != dtype:
        loss = loss.to(dtype)
    if options.output_device is None:
        return loss
    return move(loss, resolve_device(options.output_device, options.who, "output_device"))
