"""Lets a DataLoader with workers load data that is on an accelerator.

A forked worker cannot use an accelerator. When one tries to, it sends the batch's indices back in
place of the batch, and the loader's own process loads them. So the order of the batches is kept.
"""

import dataclasses
import functools
import re
from collections.abc import Callable

from torch.utils.data import get_worker_info

from pydevsync import _torch_private
from pydevsync._align.missing import log
from pydevsync._patches import Patch
from pydevsync._torch_private import Feature

_REFUSED_AFTER_FORK = re.compile("forked subprocess|CUDA error: initialization error")


@dataclasses.dataclass
class _Unfetched:
    """What a worker sends in place of a batch that it could not load."""

    indices: object


def _fetch(fetch: Callable[[object, object], object], fetcher: object, indices: object) -> object:
    """Return a batch, or in a worker that may not use the accelerator, only its indices."""
    try:
        return fetch(fetcher, indices)
    except RuntimeError as error:
        is_in_worker = get_worker_info() is not None
        if not is_in_worker or not _REFUSED_AFTER_FORK.search(str(error)):
            raise
    return _Unfetched(indices)


def _next_data(next_data: Callable[[object], object], iterator: object) -> object:
    """Return the workers' next batch, and load it here if they could not."""
    batch = next_data(iterator)
    if not isinstance(batch, _Unfetched):
        return batch
    log.announce("a DataLoader's workers cannot use the accelerator; loading in the main process")
    return _torch_private.fetch_batch(iterator, batch.indices)


_loader_patch = functools.partial(
    Patch,
    reason="The main process loads a batch that a forked worker cannot.",
    feature=Feature.DATA_LOADERS.value,
    only_if=lambda: _torch_private.supports(Feature.DATA_LOADERS),
)
PATCHES = (
    _loader_patch(
        owner="torch.utils.data._utils.fetch:_MapDatasetFetcher", name="fetch", value=_fetch
    ),
    _loader_patch(
        owner="torch.utils.data.dataloader:_MultiProcessingDataLoaderIter",
        name="_next_data",
        value=_next_data,
    ),
)
