"""How each collective is called, and what it means in plain torch."""

import torch

import pydevsync

EXACT = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "prod": torch.prod,
}
REDUCING = ["reduce", "all_reduce", "reduce_scatter"]
NAMES = ["broadcast", "scatter", "gather", "all_gather", "all_to_all", *REDUCING]


def meaning(name, terms, dim=0, other_dim=0, op="sum"):
    n = len(terms)
    if name == "all_to_all":
        cuts = [term.tensor_split(n, other_dim) for term in terms]
        return [torch.cat(pieces, dim) for pieces in zip(*cuts, strict=True)]
    if name in REDUCING:
        whole = EXACT[op](torch.stack(terms), 0)
    else:
        whole = torch.cat(terms, dim) if "gather" in name else terms[0]
    if "scatter" in name:
        return whole.tensor_split(n, dim)
    return [whole] * (1 if name in ("gather", "reduce") else n)


def call(name, trees, devices, dim=0, other_dim=0, op="sum"):
    """Any collective, with a list as its result."""
    return {
        "broadcast": lambda: pydevsync.broadcast(trees[0], devices),
        "scatter": lambda: pydevsync.scatter(trees[0], devices, dim=dim),
        "gather": lambda: [pydevsync.gather(trees, dim=dim)],
        "all_gather": lambda: pydevsync.all_gather(trees, dim=dim),
        "all_to_all": lambda: pydevsync.all_to_all(trees, split_dim=other_dim, cat_dim=dim),
        "reduce": lambda: [pydevsync.reduce(trees, op=op)],
        "all_reduce": lambda: pydevsync.all_reduce(trees, op=op),
        "reduce_scatter": lambda: pydevsync.reduce_scatter(trees, dim=dim, op=op),
    }[name]()
