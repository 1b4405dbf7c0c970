"""Keeps a layer's batch statistics for a checkpoint, which recomputes each replica on its own."""

import dataclasses
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._parallel.batch_statistics import Statistics


@dataclasses.dataclass(frozen=True, eq=False)
class _RecordedCall:
    """One call of the layer. Its tensors have no graph."""

    input_signature: object
    moments: Tensor  # of its own chunk, by which it is recognised
    stacked_statistics: Tensor  # the mean, variance and unbiased variance of the batch
    requires_grad: bool
    count: int


def _signature_of(input: Tensor) -> object:
    return (input.shape, input.dtype, input.device, input.requires_grad)


class History:
    """The calls of one layer that a checkpoint may yet repeat.

    It holds them weakly. The checkpoint, or else the graph, keeps each alive.
    """

    def __init__(self) -> None:
        self._calls: weakref.WeakSet[_RecordedCall] = weakref.WeakSet()

    def record(
        self,
        input: Tensor,
        *,
        moments: Tensor,
        statistics: Statistics,
        pack_hook: Callable[..., object],
    ) -> None:
        """Keep a call that saved its tensors through ``pack_hook``, for as long as they last."""
        tensors = [statistics.mean, statistics.variance, statistics.unbiased_variance]
        call = _RecordedCall(
            input_signature=_signature_of(input),
            moments=moments.detach(),
            stacked_statistics=torch.stack([tensor.detach() for tensor in tensors]),
            requires_grad=statistics.mean.requires_grad,
            count=statistics.value_count,
        )
        self._calls.add(call)
        if _torch_private.is_checkpoint_hook(pack_hook):
            vars(pack_hook).setdefault("pydevsync_calls", []).append(call)
        elif moments.grad_fn is not None:  # another kind of hook may last for good
            moments.grad_fn.metadata["pydevsync_call"] = call  # type: ignore[index]

    def has_call_with(self, input: Tensor) -> bool:
        return any(call.input_signature == _signature_of(input) for call in self._calls)

    def replay(self, input: Tensor, moments: Tensor) -> Statistics:
        """Return the statistics of the call that had this input."""
        calls = [call for call in self._calls if call.input_signature == _signature_of(input)]
        first_call = calls[0]
        if len(calls) == 1:
            stacked = first_call.stacked_statistics
        else:
            stacked = _statistics_of_nearest(calls, moments.detach())
        # A checkpoint expects the same tensors to be saved as the first time.
        mean, variance, unbiased_variance = (
            tensor.clone().requires_grad_(first_call.requires_grad) for tensor in stacked
        )
        return Statistics(mean, variance, unbiased_variance, first_call.count)


def _statistics_of_nearest(calls: list[_RecordedCall], moments: Tensor) -> Tensor:
    """Return the statistics of the call whose chunk had these moments, without a host wait.

    They are NaN if two calls had this same chunk in different batches, so that neither is known.
    """
    distances = (torch.stack([call.moments for call in calls]) - moments).abs().sum(dim=(1, 2))
    is_farther = (distances > distances.min()).view(-1, 1, 1)
    candidates = torch.stack([call.stacked_statistics for call in calls])
    # Among the nearest calls, the lowest and the highest value agree only if all do.
    lowest = candidates.masked_fill(is_farther, torch.inf).amin(dim=0)
    highest = candidates.masked_fill(is_farther, -torch.inf).amax(dim=0)
    return lowest.masked_fill(~torch.isclose(lowest, highest, atol=1e-6), torch.nan)
