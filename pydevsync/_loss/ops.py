"""The back ends' loss functions as torch operators, so that torch.compile can trace through them.

They have no gradient of their own, and are private to the pipeline. An exported program names
them, so a schema may change only under a new name.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import backend_for, memory
from pydevsync._backends.interface import (
    SAVED_WIDTH,
    STATS_WIDTH,
    LossOptions,
    Rows,
    compute_dtype_for,
)
from pydevsync._loss.buffers import prepare_buffer
from pydevsync._loss.validation import check_labels

_library = torch.library.Library("pydevsync", "FRAGMENT")

# The type and the name that a field of LossOptions has in a schema.
_OPTION_ARGUMENTS = {
    "caller": ("str", "who"),
    "ignore_index": ("SymInt", "ignore_index"),
    "reduction": ("str", "reduction"),
    "label_smoothing": ("float", "smoothing"),
    "logit_scale": ("float", "scale"),
    "softcap": ("float", "softcap"),
    "z_loss": ("float", "z_loss"),
    "shift": ("bool", "shift"),
    "all_statistics": ("bool", "all_statistics"),
    "beta": ("float", "beta"),
    "teacher_logit_scale": ("float", "teacher_scale"),
    "teacher_softcap": ("float", "teacher_softcap"),
}
ROW_OPTIONS = ("ignore_index", "label_smoothing", "logit_scale", "softcap")
_TARGET = "Tensor target, Tensor? weight, SymInt first_class, SymInt total_classes"


def _can_skip_dispatcher(operands: Sequence[object]) -> bool:
    tensors = [value for value in operands if isinstance(value, Tensor)]
    return memory.are_base_tensors(tensors) and all(map(memory.holds_its_values, tensors))


def define(
    name: str,
    *,
    operands: str,
    fields: Sequence[str],
    results: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
) -> Callable[..., Any]:
    """Register an operator, and return a function that calls it.

    That function, ``kernel`` and ``fake`` all take the operands and then ``options=``. The
    operator takes the named ``fields`` of the options in its place.
    """
    arguments = [_OPTION_ARGUMENTS[field] for field in fields]
    keywords = {keyword: field for (_, keyword), field in zip(arguments, fields, strict=True)}
    signature = ", ".join([operands, *(" ".join(argument) for argument in arguments)])
    operand_count = operands.count(",") + 1

    def from_operator(function: Callable[..., Any]) -> Callable[..., Any]:
        def unflattened(*flat: Any) -> Any:
            options = LossOptions(**dict(zip(fields, flat[operand_count:], strict=True)))
            return function(*flat[:operand_count], options=options)

        return unflattened

    _library.define(f"{name}({signature}) -> {results}")
    _library.impl(name, from_operator(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"pydevsync::{name}", from_operator(fake), lib=_library)
    operator = getattr(torch.ops.pydevsync, name).default

    def call(*args: Any, options: LossOptions, **kwargs: Any) -> Any:
        if _torch_private.is_traced() or not _can_skip_dispatcher([*args, *kwargs.values()]):
            flat = {keyword: getattr(options, field) for keyword, field in keywords.items()}
            return operator(*args, **kwargs, **flat)
        # The dispatcher's way round costs more than the kernels do on a small input.
        with _torch_private.without_function_modes():
            return kernel(*args, options=options, **kwargs)

    return call


def _checked_labels(labels: Tensor, classes: int, *, options: LossOptions) -> Tensor:
    """Return a copy of the labels, which is what keeps their check alive in a compiled graph."""
    check_labels(labels, classes, options)
    return labels.clone()


checked_labels = define(
    "checked_labels",
    operands="Tensor labels, SymInt classes",
    fields=("ignore_index", "shift", "caller"),
    results="Tensor",
    kernel=_checked_labels,
    fake=lambda labels, classes, options: labels.clone(),
)


def _row_stats(logits: Tensor, *target: Any, options: LossOptions) -> Tensor:
    return backend_for(logits.device).row_stats(Rows(logits, *target), options)


def _fake_stats(logits: Tensor) -> Tensor:
    rows = math.prod(logits.shape[:-1])
    return logits.new_empty((rows, STATS_WIDTH), dtype=compute_dtype_for(logits.dtype))


row_stats = define(
    "row_stats",
    operands=f"Tensor logits, {_TARGET}",
    fields=ROW_OPTIONS,
    results="Tensor",
    kernel=_row_stats,
    fake=lambda logits, *target, options: _fake_stats(logits),
)


def _finish_rows(
    stats: Tensor, labels: Tensor | None, weight: Tensor | None, classes: int, options: LossOptions
) -> tuple[Tensor, Tensor, Tensor]:
    return backend_for(stats.device).finish_rows(stats, labels, weight, classes, options)


def _fake_finish_rows(
    stats: Tensor, labels: Tensor | None, weight: Tensor | None, classes: int, options: LossOptions
) -> tuple[Tensor, Tensor, Tensor]:
    rows = stats.shape[1]
    loss = stats.new_empty((rows,) if options.reduction == "none" else ())
    return loss, stats.new_empty(()), stats.new_empty((rows, SAVED_WIDTH))


finish_rows = define(
    "finish_rows",
    operands="Tensor stats, Tensor? labels, Tensor? weight, SymInt classes",
    fields=("ignore_index", "z_loss", "reduction"),
    results="(Tensor, Tensor, Tensor)",
    kernel=_finish_rows,
    fake=_fake_finish_rows,
)


def _logits_gradient(
    saved: Tensor, factor: Tensor, logits: Tensor, *target: Any, options: LossOptions
) -> Tensor:
    out = prepare_buffer(torch.empty_like(logits))
    backend_for(out.device).row_gradient(out, Rows(logits, *target), saved, factor, options)
    return out


logits_gradient = define(
    "logits_gradient",
    operands=f"Tensor saved, Tensor factor, Tensor logits, {_TARGET}",
    fields=ROW_OPTIONS,
    results="Tensor",
    kernel=_logits_gradient,
    fake=lambda saved, factor, logits, *target, options: torch.empty_like(logits),
)

# The rest write over an operand. Like any raw write, they leave its version to the caller.


def _logits_gradient_(
    saved: Tensor, factor: Tensor, logits: Tensor, *target: Any, options: LossOptions
) -> None:
    backend_for(logits.device).row_gradient(logits, Rows(logits, *target), saved, factor, options)


logits_gradient_ = define(
    "logits_gradient_",
    operands=f"Tensor saved, Tensor factor, Tensor(a!) logits, {_TARGET}",
    fields=ROW_OPTIONS,
    results="()",
    kernel=_logits_gradient_,
    fake=lambda *operands, options: None,
)


def _stats_and_gradient_(
    factor: Tensor, logits: Tensor, *target: Any, options: LossOptions
) -> Tensor:
    return backend_for(logits.device).row_stats_and_gradient(Rows(logits, *target), factor, options)


stats_and_gradient_ = define(
    "stats_and_gradient_",
    operands=f"Tensor factor, Tensor(a!) logits, {_TARGET}",
    fields=(*ROW_OPTIONS, "z_loss"),
    results="Tensor",
    kernel=_stats_and_gradient_,
    fake=lambda factor, logits, *target, options: _fake_stats(logits),
)

scale_ = define(
    "scale_",
    operands="Tensor(a!) values, Tensor factor",
    fields=(),
    results="()",
    kernel=lambda values, factor, options: backend_for(values.device).scale(values, factor),
    fake=lambda values, factor, options: None,
)
