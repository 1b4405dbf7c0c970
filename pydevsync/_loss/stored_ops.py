"""Keeps the programs that ``torch.export`` wrote with release 0.1 running.

They name an operator that nothing else uses any more. Importing this module registers it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._backends.interface import LossOptions
from pydevsync._loss import ops
from pydevsync._loss.chunks import HeadOperands, head_chunks
from pydevsync._loss.cross_entropy_ops import ROW_OPTIONS
from pydevsync._loss.objectives import CROSS_ENTROPY


def _head_pass(
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    factor: Tensor,
    needs_grad: Sequence[bool],
    dtype: torch.dtype,
    chunk_rows: int,
    skip_ignored: bool,
    z_loss: float,
    reduction: str,
    first_class: int,
    total_classes: int,
    *,
    options: LossOptions,
) -> tuple[Tensor, ...]:
    """Return the loss, the mean's divisor, and the gradients of the input, weight and bias."""
    options = options._replace(z_loss=z_loss, reduction=reduction)
    label_count = None
    if skip_ignored and not target.is_floating_point():
        label_count = (target != options.ignore_index).sum().cpu()
    operands = HeadOperands(
        features=input,
        linear_weight=linear_weight,
        bias=bias,
        adapter_features=None,
        adapter_weight=None,
        teacher_features=None,
        teacher_weight=None,
        teacher_bias=None,
        target=target,
        weight=weight,
        label_count=label_count,
        factor=factor if any(needs_grad) else None,
        needs_grad=[*needs_grad, False, False],  # there is no adapter
        dtype=dtype,
        wide_products=False,
        chunk_rows=chunk_rows,
        keep_chunk=False,
        objective=CROSS_ENTROPY.name,
    )
    head = head_chunks(operands, options)
    stats = head.stats.unsqueeze(0)
    result, _ = CROSS_ENTROPY.finish(stats, target, weight, total_classes, options)
    (loss,) = result.outputs
    return loss, result.divisor, head.features_gradient, head.weight_gradient, head.bias_gradient


ops.define(
    "head_pass",
    operands=(
        "Tensor input, Tensor linear_weight, Tensor? bias, Tensor target, Tensor? weight, "
        "Tensor upstream, bool[] wanted, ScalarType dtype, SymInt chunk_rows, bool skip_ignored, "
        "float z_loss, str reduction, SymInt first_class, SymInt total_classes"
    ),
    fields=ROW_OPTIONS,
    results="(Tensor, Tensor, Tensor, Tensor, Tensor)",
    kernel=_head_pass,
    fake=_head_pass,  # it calls only operators, which have fakes of their own
)
