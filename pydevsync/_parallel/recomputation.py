"""Keeps a layer's batch statistics for a checkpoint, which recomputes each replica on its own."""

import dataclasses
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._parallel.batch_statistics import Statistics


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """One call of the layer. Its tensors have no graph."""

    input_kind: object
    moments: Tensor  # of its own chunk, by which it is recognised
    statistics: Tensor  # the fields of a Statistics, stacked
    requires_grad: bool
    count: int


def _kind_of(input: Tensor) -> object:
    return input.shape, input.dtype, input.device, input.requires_grad


class History:
    """The calls of one layer that a checkpoint may yet repeat."""

    def __init__(self) -> None:
        self._calls: weakref.WeakSet[_Call] = weakref.WeakSet()

    def record(
        self,
        input: Tensor,
        *,
        moments: Tensor,
        statistics: Statistics,
        count: int,
        pack_hook: Callable[..., object],
    ) -> None:
        """Keep a call that saved its tensors through ``pack_hook``, for as long as they last."""
        call = _Call(
            input_kind=_kind_of(input),
            moments=moments.detach(),
            statistics=torch.stack([each.detach() for each in statistics]),
            requires_grad=statistics.mean.requires_grad,
            count=count,
        )
        self._calls.add(call)
        if _torch_private.is_checkpoint_hook(pack_hook):
            vars(pack_hook).setdefault("pydevsync_calls", []).append(call)
        elif moments.grad_fn is not None:  # another kind of hook may last for good
            moments.grad_fn.metadata["pydevsync_call"] = call  # type: ignore[index]

    def has_call_with(self, input: Tensor) -> bool:
        return any(call.input_kind == _kind_of(input) for call in self._calls)

    def replay(self, input: Tensor, moments: Tensor) -> tuple[Statistics, int]:
        """Return the statistics and the count of the call that had this input."""
        calls = [call for call in self._calls if call.input_kind == _kind_of(input)]
        statistics = calls[0].statistics if len(calls) == 1 else _nearest(calls, moments.detach())
        # A checkpoint expects the same tensors to be saved as the first time.
        fields = [field.clone().requires_grad_(calls[0].requires_grad) for field in statistics]
        return Statistics(*fields), calls[0].count


def _nearest(calls: list[_Call], moments: Tensor) -> Tensor:
    """Return the statistics of the call whose chunk had these moments, without a host wait.

    They are NaN if two calls had this same chunk in different batches, so that neither is known.
    """
    distances = (torch.stack([call.moments for call in calls]) - moments).abs().sum((1, 2))
    is_other = (distances > distances.min()).view(-1, 1, 1)
    candidates = torch.stack([call.statistics for call in calls])
    lowest = candidates.masked_fill(is_other, torch.inf).amin(0)
    highest = candidates.masked_fill(is_other, -torch.inf).amax(0)
    return lowest.masked_fill(~torch.isclose(lowest, highest, atol=1e-6), torch.nan)
