"""Makes torch operators of the kernels, so that torch.compile can trace through the losses.

The operators have no gradient of their own, and are private to the pipeline. An exported program
names them, so a schema may change only under a new name.

The two that every objective uses are here. The others are in ``cross_entropy_ops.py``,
``token_ops.py``, ``chunks.py`` and ``stored_ops.py``.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import backend_for, memory
from pydevsync._backends.interface import LossOptions, compute_dtype_for
from pydevsync._loss.validation import check_labels

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_library = torch.library.Library("pydevsync", "FRAGMENT")


class _SchemaArgument(NamedTuple):
    type: str
    name: str


# How each field of LossOptions appears in a schema.
_SCHEMA_ARGUMENTS = {
    "caller": _SchemaArgument("str", "who"),
    "ignore_index": _SchemaArgument("SymInt", "ignore_index"),
    "reduction": _SchemaArgument("str", "reduction"),
    "label_smoothing": _SchemaArgument("float", "smoothing"),
    "logit_scale": _SchemaArgument("float", "scale"),
    "softcap": _SchemaArgument("float", "softcap"),
    "z_loss": _SchemaArgument("float", "z_loss"),
    "shift": _SchemaArgument("bool", "shift"),
    "all_statistics": _SchemaArgument("bool", "all_statistics"),
    "beta": _SchemaArgument("float", "beta"),
    "teacher_logit_scale": _SchemaArgument("float", "teacher_scale"),
    "teacher_softcap": _SchemaArgument("float", "teacher_softcap"),
}


def _can_skip_dispatcher(operands: Sequence[object]) -> bool:
    """Return whether a kernel can read the operands' memory as it is."""
    tensors = [value for value in operands if isinstance(value, Tensor)]
    return memory.are_base_tensors(tensors) and all(map(memory.holds_its_values, tensors))


def define(
    name: str,
    *,
    operands: str,
    fields: Sequence[str],
    results: str,
    kernel: Callable[_Parameters, _Result],
    fake: Callable[..., _Result],
) -> Callable[_Parameters, _Result]:
    """Register the operator ``pydevsync::name``, and return a function that calls it.

    That function, ``kernel`` and ``fake`` all take the operands and then ``options=``. A schema has
    no type for a ``LossOptions``, so the operator takes some of its fields in its place.

    Args:
        operands: The schema's arguments before those fields.
        fields: The fields of ``LossOptions`` that the kernel reads.
        results: The schema's return type.
        kernel: Computes the results.
        fake: Returns empty results of the right shapes, for tracing.
    """
    arguments = [_SCHEMA_ARGUMENTS[field] for field in fields]
    field_by_keyword = {_SCHEMA_ARGUMENTS[field].name: field for field in fields}
    declarations = [f"{argument.type} {argument.name}" for argument in arguments]
    signature = ", ".join([operands, *declarations])
    operand_count = len(operands.split(","))

    def for_dispatcher(function: Callable[..., _Result]) -> Callable[..., _Result]:
        def with_options(*args: Any) -> _Result:
            option_values = args[operand_count:]
            options = LossOptions(**dict(zip(fields, option_values, strict=True)))
            return function(*args[:operand_count], options=options)

        return with_options

    _library.define(f"{name}({signature}) -> {results}")
    _library.impl(name, for_dispatcher(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"pydevsync::{name}", for_dispatcher(fake), lib=_library)
    operator = getattr(torch.ops.pydevsync, name).default
    # A ParamSpec cannot say that ``options`` is one of the kernel's keywords.
    run_kernel: Callable[..., _Result] = kernel

    def call(*args: object, options: LossOptions, **kwargs: object) -> _Result:
        if _torch_private.is_traced() or not _can_skip_dispatcher([*args, *kwargs.values()]):
            flat_options = {
                keyword: getattr(options, field) for keyword, field in field_by_keyword.items()
            }
            return operator(*args, **kwargs, **flat_options)
        # On a small input, going through the dispatcher costs more than the kernel does.
        with _torch_private.without_function_modes():
            return run_kernel(*args, options=options, **kwargs)

    return cast(Callable[_Parameters, _Result], call)


def new_stats(logits: Tensor, width: int) -> Tensor:
    """Allocate ``width`` statistics in the compute dtype for each row of the logits."""
    rows = math.prod(logits.shape[:-1])
    return logits.new_empty((rows, width), dtype=compute_dtype_for(logits.dtype))


def _checked_labels(labels: Tensor, classes: int, *, options: LossOptions) -> Tensor:
    """Check the labels and return a copy, whose use keeps the check alive in a compiled graph."""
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


def _scale_(values: Tensor, factor: Tensor, *, options: LossOptions) -> None:
    """Multiply in place by one value. Like any raw write, it leaves the version to the caller."""
    backend_for(values.device).scale(values, factor)


scale_ = define(
    "scale_",
    operands="Tensor(a!) values, Tensor factor",
    fields=(),
    results="()",
    kernel=_scale_,
    fake=lambda values, factor, options: None,
)
