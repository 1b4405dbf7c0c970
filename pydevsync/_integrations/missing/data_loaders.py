"""Lets a DataLoader with workers load data that is on an accelerator.

A forked worker cannot use an accelerator. When one tries to, it sends the batch's indices back in
place of the batch, and the loader's own process loads them. So the order of the batches is kept.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from pydevsync import _torch_private
from pydevsync._align.missing import log
from pydevsync._patches import Patch, wrapped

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


def patches() -> Iterator[Patch]:
    if not _torch_private.supports(_torch_private.Feature.DATA_LOADERS):
        return
    in_worker, in_loader = _torch_private.data_loader_hooks()
    yield wrapped(*in_worker, _fetch)
    yield wrapped(*in_loader, _next_data)
