"""Private names of DataLoader, and of torch's registry of containers."""

from typing import Any

import torch

from pydevsync._torch_private.table import Feature, always, uses


@uses(
    "torch.utils.data._utils.fetch._MapDatasetFetcher.fetch",
    "torch.utils.data.dataloader._BaseDataLoaderIter()._dataset",
    "torch.utils.data.dataloader._BaseDataLoaderIter()._auto_collation",
    "torch.utils.data.dataloader._BaseDataLoaderIter()._collate_fn",
    "torch.utils.data.dataloader._BaseDataLoaderIter()._drop_last",
    disables=Feature.DATA_LOADERS,
)
def fetch_batch(iterator: Any, indices: object) -> object:
    """Load one batch of a DataLoader's iterator in this process, as its workers would."""
    fetcher = torch.utils.data._utils.fetch._MapDatasetFetcher(
        dataset=iterator._dataset,
        auto_collation=iterator._auto_collation,
        collate_fn=iterator._collate_fn,
        drop_last=iterator._drop_last,
    )
    return fetcher.fetch(indices)


@uses(
    "torch.utils._pytree.SUPPORTED_NODES",
    fallback=always(None),
    effect="A type that only torch's pytree knows is a leaf.",
)
def pytree_node(cls: type) -> Any:
    """Return the functions with which a type is registered in torch's pytree, or None."""
    return torch.utils._pytree.SUPPORTED_NODES.get(cls)
