"""Lets a DataLoader with workers load data that is on an accelerator.

A forked worker cannot use an accelerator. When one tries to, it sends the batch's indices back in
place of the batch, and the loader's own process loads them. So the order of the batches is kept.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from pydevsync import _torch_private
from pydevsync._align.missing import log
from pydevsync._patches import Patch
from pydevsync._torch_private import Feature

_REFUSED_AFTER_FORK = re.compile("forked subprocess|CUDA error: initialization error")


@dataclasses.dataclass
class _Unfetched:
    indices: object


def _fetch(fetch: Callable[..., Any], fetcher: object, indices: object) -> object:
    try:
        return fetch(fetcher, indices)
    except RuntimeError as error:
        if get_worker_info() is None or not _REFUSED_AFTER_FORK.search(str(error)):
            raise
    return _Unfetched(indices)


def _next_data(next_data: Callable[..., Any], iterator: object) -> object:
    batch = next_data(iterator)
    if not isinstance(batch, _Unfetched):
        return batch
    log.announce("a DataLoader's workers cannot use the accelerator; loading in the main process")
    return _torch_private.fetch_batch(iterator, batch.indices)


PATCHES = tuple(
    Patch(
        owner=owner,
        name=name,
        reason="The main process loads a batch that a forked worker cannot.",
        feature=Feature.DATA_LOADERS.value,
        value=handler,
        only_if=lambda: _torch_private.supports(Feature.DATA_LOADERS),
    )
    for owner, name, handler in [
        ("torch.utils.data._utils.fetch:_MapDatasetFetcher", "fetch", _fetch),
        ("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter", "_next_data", _next_data),
    ]
)
