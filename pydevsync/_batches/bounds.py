"""Checks on the host what a GPU's kernel would assert.

A wrong reading may index past the end of a table. On a GPU that ends every later call of the
process, so a trial must raise before the kernel starts.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_ALONG_DIM = frozenset(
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


def _check_range(name: str, index: Tensor, size: int, *, wraps: bool = False) -> None:
    if not index.numel():
        return
    for value in map(int, torch.aminmax(index)):
        if not (-size if wraps else 0) <= value < size:
            raise IndexError(f"index {value} is out of bounds for a size of {size}, in {name}")


def _check_indices(name: str, tensor: Tensor, indices: list[Tensor | None]) -> None:
    dim = 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dim += index.dim()
            continue
        if index is not None and dim < tensor.dim():
            _check_range(name, index, tensor.shape[dim], wraps=True)
        dim += 1


def check(name: str, arguments: Mapping[str, Any]) -> None:
    """Raise if the operator with this name, without underscores at its ends, would assert."""
    tensor: Any = arguments.get("self")
    if name in _ALONG_DIM and tensor.dim():
        size = tensor.size(arguments["dim"])
        _check_range(name, arguments["index"], size, wraps=name == "index_fill")
    elif name in ("index", "index_put", "index_put_impl"):
        _check_indices(name, tensor, arguments["indices"])
    elif name in ("take", "put"):
        _check_range(name, arguments["index"], tensor.numel(), wraps=True)
    elif name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        _check_range(name, arguments["indices"], len(arguments["weight"]))
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        labels = arguments["target"]
        classes = tensor.shape[1 if tensor.dim() > 1 else 0]
        _check_range(name, labels[labels != arguments["ignore_index"]], classes)
    elif name == "masked_scatter":
        mask, _ = torch.broadcast_tensors(arguments["mask"], tensor)
        if mask.sum() > arguments["source"].numel():
            raise IndexError("the mask of masked_scatter selects more values than its source has")
    elif name == "binary_cross_entropy":
        for values in (tensor, arguments["target"]):
            if not ((values >= 0) & (values <= 1)).all():
                raise ValueError("binary_cross_entropy takes values from 0 to 1")
    elif name == "assert_async" and not tensor:
        raise AssertionError(arguments.get("assert_msg", "an assertion on the device failed"))
