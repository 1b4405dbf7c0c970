"""How each collective is called, and what it means in plain torch.

``dim`` is a collective's only dimension, or the ``cat_dim`` of ``all_to_all``.
"""

import torch

import pydevsync

EXACT = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "prod": torch.prod,
}
WITH_ONE_INPUT = ["broadcast", "scatter"]
WITH_ONE_OUTPUT = ["gather", "reduce"]
CONCATENATING = ["gather", "all_gather", "all_to_all"]
REDUCING = ["reduce", "all_reduce", "reduce_scatter"]
NAMES = [*WITH_ONE_INPUT, *CONCATENATING, *REDUCING]
NAMES_AND_OPS = [(name, op) for name in NAMES for op in (EXACT if name in REDUCING else ["sum"])]


def meaning(name, inputs, dim=0, split_dim=0, op="sum"):
    """Return the outputs of a collective, given a tensor for each device or rank."""
    count = len(inputs)
    if name == "all_to_all":
        pieces_by_input = [tensor.tensor_split(count, split_dim) for tensor in inputs]
        return [torch.cat(pieces, dim) for pieces in zip(*pieces_by_input, strict=True)]
    if name in REDUCING:
        whole = EXACT[op](torch.stack(inputs), 0)
    elif name in CONCATENATING:
        whole = torch.cat(inputs, dim)
    else:
        whole = inputs[0]
    if name in ("scatter", "reduce_scatter"):
        return whole.tensor_split(count, dim)
    return [whole] if name in WITH_ONE_OUTPUT else [whole] * count


def call(name, trees, devices, dim=0, split_dim=0, op="sum"):
    """Call a collective between devices, and return a list of its outputs."""
    calls = {
        "broadcast": lambda: pydevsync.broadcast(trees[0], devices),
        "scatter": lambda: pydevsync.scatter(trees[0], devices, dim=dim),
        "gather": lambda: [pydevsync.gather(trees, dim=dim)],
        "all_gather": lambda: pydevsync.all_gather(trees, dim=dim),
        "all_to_all": lambda: pydevsync.all_to_all(trees, split_dim=split_dim, cat_dim=dim),
        "reduce": lambda: [pydevsync.reduce(trees, op=op)],
        "all_reduce": lambda: pydevsync.all_reduce(trees, op=op),
        "reduce_scatter": lambda: pydevsync.reduce_scatter(trees, dim=dim, op=op),
    }
    return calls[name]()
