"""What each collective means, in plain torch."""

import torch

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
