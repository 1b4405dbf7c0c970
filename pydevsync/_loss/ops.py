"""The back ends' loss functions as torch operators, so that torch.compile can trace through them.

They have no gradient of their own, and are private to the autograd functions that call them.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import backend_for, memory
from pydevsync._backends.interface import RowSpec, wide_dtype
from pydevsync._loss.labels import check_labels

_library = torch.library.Library("pydevsync", "FRAGMENT")
_ROWS = "Tensor logits, Tensor target, Tensor? weight"
SPEC = (
    "SymInt first_class, SymInt total_classes, SymInt ignore_index, float smoothing, float scale, "
    "float softcap"
)


def _needs_dispatcher(tensor: Tensor) -> bool:
    lazy = tensor.is_neg() or _torch_private.is_zero_tensor(tensor)
    return lazy or tensor.is_meta or _torch_private.is_batched_gradient(tensor)


def define(schema: str, kernel: Any, fake: Any) -> Any:
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pydevsync::{name}", fake, lib=_library)
    operator = getattr(torch.ops.pydevsync, name).default

    def call(*arguments: Any) -> Any:
        if _torch_private.is_traced():
            return operator(*arguments)
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if not memory.are_plain_types(tensors) or any(map(_needs_dispatcher, tensors)):
            return operator(*arguments)
        # The dispatcher's way round costs more than the kernels do on a small input.
        with _torch_private.without_function_modes():
            return kernel(*arguments)

    return call


def _checked_labels(
    labels: Tensor, classes: int, ignore_index: int, shift: bool, who: str
) -> Tensor:
    check_labels(labels, classes, ignore_index, shift, who)
    return labels.clone()


def _row_stats(logits: Tensor, target: Tensor, weight: Tensor | None, *spec: Any) -> Tensor:
    return backend_for(logits.device).row_stats(logits, target, weight, RowSpec(*spec))


def _fake_row_stats(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty((math.prod(logits.shape[:-1]), 4), dtype=wide_dtype(logits.dtype))


def _finish_rows(stats: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    return backend_for(stats.device).finish_rows(stats, *others)


def _fake_finish_rows(stats: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, reduction = stats.shape[1], others[-1]
    loss = stats.new_empty((rows,) if reduction == "none" else ())
    return loss, stats.new_empty(()), stats.new_empty((rows, 2))


def _write_gradient(
    out: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    saved: Tensor,
    upstream: Tensor,
    divisor: Tensor | None,
    *spec: Any,
) -> None:
    backend_for(logits.device).row_gradient(
        out, logits, target, weight, saved, upstream.contiguous(), divisor, RowSpec(*spec)
    )


def _row_gradient(logits: Tensor, *others: Any) -> Tensor:
    out = backend_for(logits.device).fresh(torch.empty_like(logits))
    _write_gradient(out, logits, *others)
    return out


# The copy is what keeps the check alive in a compiled graph.
checked_labels = define(
    "checked_labels(Tensor labels, SymInt classes, SymInt ignore_index, bool shift, str who) "
    "-> Tensor",
    _checked_labels,
    lambda labels, *_: labels.clone(),
)
row_stats = define(f"row_stats({_ROWS}, {SPEC}) -> Tensor", _row_stats, _fake_row_stats)
finish_rows = define(
    "finish_rows(Tensor stats, Tensor? labels, Tensor? weight, SymInt classes, "
    "SymInt ignore_index, float z_loss, str reduction) -> (Tensor, Tensor, Tensor)",
    _finish_rows,
    _fake_finish_rows,
)
row_gradient = define(
    f"row_gradient({_ROWS}, Tensor saved, Tensor upstream, Tensor? divisor, {SPEC}) -> Tensor",
    _row_gradient,
    lambda logits, *_: torch.empty_like(logits),
)
# Writes over the logits. Like any raw write, it leaves their version counter to the caller.
row_gradient_ = define(
    "row_gradient_(Tensor(a!) logits, Tensor target, Tensor? weight, Tensor saved, "
    f"Tensor upstream, Tensor? divisor, {SPEC}) -> ()",
    lambda logits, *others: _write_gradient(logits, logits, *others),
    lambda *_: None,
)
