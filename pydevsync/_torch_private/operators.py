"""Private names of operators and of their schemas."""

from collections.abc import Callable
from typing import Any

import torch

from pydevsync._torch_private.table import Feature, always, attribute_name, uses

_RULE_IS_IDLE = "No call has the name, so the rule is idle."


@uses("torch.ops.aten.add.Tensor._schema", disables=(Feature.TRIAL, Feature.PLANNING))
def schema_of(operator: object) -> Any:
    """Return an operator's schema, or None for one that takes functions, as ``torch.cond`` does."""
    return getattr(operator, "_schema", None)


@uses(
    "torch._ops.OpOverloadPacket",
    "torch._ops.OpOverload()._schema",
    "torch._ops.OpOverload",
    disables=(Feature.ALIGNMENT, Feature.PLANNING),
)
def written_arguments(func: object) -> list[int | str]:
    """Return the positions and names that an operator's schema marks as written."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        first_overload = func.overloads()[0]
        func = getattr(func, first_overload)
    if not isinstance(func, torch._ops.OpOverload):
        return []
    written: list[int | str] = []
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written += [position, argument.name]
    return written


@uses(
    "torch._VF._pack_padded_sequence",
    is_alias=True,
    fallback=always(None),
    effect="The lengths of a packed sequence are not moved to the CPU.",
)
def pack_padded_sequence(*args: Any) -> object:
    """Name the operator behind ``pack_padded_sequence``, for a function mode to recognise."""
    return torch._VF._pack_padded_sequence(*args)


@uses(
    "torch._C._nn._parse_to",
    is_alias=True,
    fallback=always(None),
    effect="A missing device in `Module.to` is repaired for each tensor instead.",
)
def parse_to(*args: Any, **kwargs: Any) -> object:
    """Name the function that reads the arguments of ``Module.to``, for a mode to recognise."""
    return torch._C._nn._parse_to(*args, **kwargs)


for _operator in (
    "_foreach_add_",
    "_foreach_copy_",
    "_fused_adam_",
    "_has_compatible_shallow_copy_type",
    "_nested_view_from_jagged",
    "_pad_packed_sequence",
):
    attribute_name(
        f"torch.{_operator}",
        "Recognise this operator, or its family, whose operands are aligned by a rule of its own.",
        effect=_RULE_IS_IDLE,
    )


def _planned_operator(name: str, only_if: Callable[[], bool] | None = None) -> str:
    """Enter an operator that plan_device_map knows by name, and return its qualified name."""
    attribute_name(
        f"torch.ops.aten.{name}",
        "Recognise this operator, for which plan_device_map has a rule of its own.",
        effect=_RULE_IS_IDLE,
        only_if=only_if,
    )
    return f"aten::{name}"


GROUPED_MM = _planned_operator("_grouped_mm")
SAFE_SOFTMAX = _planned_operator("_safe_softmax")
USE_CUDNN_CTC_LOSS = _planned_operator("_use_cudnn_ctc_loss")
USE_MIOPEN_CTC_LOSS = _planned_operator(
    "_use_miopen_ctc_loss", only_if=lambda: torch.__version__ >= "2.13"
)


@uses(
    "torch._foreach_copy_",
    is_alias=True,
    fallback=always(None),
    effect=_RULE_IS_IDLE,
)
def foreach_copy(*args: Any) -> None:
    """Name the operator that copies a list of tensors, for a function mode to recognise."""
    torch._foreach_copy_(*args)
