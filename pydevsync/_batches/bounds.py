"""Checks on the host what a GPU's kernel would assert.

A wrong split spec may index past the end of a table. On a GPU that ends every later call of the
process, so a trial must raise before the kernel starts.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# The operators that take ``self``, a ``dim``, and an ``index`` along that dimension.
_INDEX_ALONG_DIM = frozenset(
    (
        "gather",
        "index_add",
        "index_copy",
        "index_fill",
        "index_reduce",
        "index_select",
        "scatter",
        "scatter_add",
        "scatter_reduce",
    )
)


def check_operands(name: str, arguments: Mapping[str, Any]) -> None:
    """Raise if an operator's kernel would fail an assertion on these arguments.

    Args:
        name: The name of an ATen operator, without underscores at its ends.
        arguments: Its arguments, by their names in its schema.
    """
    if name in _INDEX_ALONG_DIM:
        tensor = arguments["self"]
        if tensor.dim() > 0:
            size = tensor.size(arguments["dim"])
            _check_range(name, arguments["index"], size, allow_negative=name == "index_fill")
    elif name in ("index", "index_put", "index_put_impl"):
        _check_advanced_indices(name, arguments["self"], arguments["indices"])
    elif name in ("take", "put"):
        _check_range(name, arguments["index"], arguments["self"].numel(), allow_negative=True)
    elif name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        _check_range(name, arguments["indices"], len(arguments["weight"]))
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        scores = arguments["self"]
        labels = arguments["target"]
        class_dim = 1 if scores.dim() > 1 else 0
        _check_range(name, labels[labels != arguments["ignore_index"]], scores.shape[class_dim])
    elif name == "masked_scatter":
        mask, _ = torch.broadcast_tensors(arguments["mask"], arguments["self"])
        if mask.sum() > arguments["source"].numel():
            raise IndexError("the mask of masked_scatter selects more values than its source has")
    elif name == "binary_cross_entropy":
        for values in (arguments["self"], arguments["target"]):
            if not ((values >= 0) & (values <= 1)).all():
                raise ValueError("binary_cross_entropy takes values from 0 to 1")
    elif name == "assert_async" and not arguments["self"]:
        raise AssertionError(arguments.get("assert_msg", "an assertion on the device failed"))


def _check_range(name: str, index: Tensor, size: int, *, allow_negative: bool = False) -> None:
    """Raise IndexError if a value of ``index`` lies outside a dimension of this size."""
    if index.numel() == 0:
        return
    lowest_allowed = -size if allow_negative else 0
    for extreme in map(int, torch.aminmax(index)):
        if not lowest_allowed <= extreme < size:
            raise IndexError(f"index {extreme} is out of bounds for a size of {size}, in {name}")


def _check_advanced_indices(name: str, tensor: Tensor, indices: Sequence[Tensor | None]) -> None:
    """Check the indices of ``tensor[...]``, where None stands for a whole dimension."""
    dim = 0
    for index in indices:
        if index is None:
            dim += 1
        elif index.dtype in (torch.bool, torch.uint8):  # a mask, which covers all its dimensions
            dim += index.dim()
        else:
            if dim < tensor.dim():
                _check_range(name, index, tensor.shape[dim], allow_negative=True)
            dim += 1
