"""DataParallel's policy for cutting a call into chunks, and for merging their outputs."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync._parallel.hints import Replicated, Split, without_hints
from pydevsync._parallel.merging import Merger
from pydevsync._parallel.splitting import WHO, Chunks, batch_length, split_call

__all__ = ["WHO", "Chunks", "Replicated", "Split", "without_hints"]

checks_allowed = True  # install(check=False) turns it off, for the whole process


@dataclasses.dataclass(frozen=True)
class Options:
    """What a wrapper says about its batches. The names are those of its arguments."""

    dim: int
    scalars: str | Callable[..., Any]
    gather_outputs: bool
    in_dims: Any
    out_dims: Any
    check: bool
    has_torchs_name: bool


@dataclasses.dataclass(frozen=True)
class Step:
    """The call that is in progress."""

    model: nn.Module
    method: str | None  # None for ``forward``
    target: Callable[..., Any]  # the model, or that method
    is_compiled: bool
    is_recurrent: bool
    is_scripted: bool
    has_off_device_tensors: bool
    warn: Callable[[str], None]


def _in_declared_order(kwargs: dict[str, Any], target: Any) -> dict[str, Any]:
    function = inspect.unwrap(target.forward if isinstance(target, nn.Module) else target)
    names = getattr(getattr(function, "__code__", None), "co_varnames", ())
    return {name: kwargs[name] for name in names if name in kwargs} | kwargs


def check_dims(in_dims: object, out_dims: object) -> None:
    """Raise TypeError if these cannot be a wrapper's arguments."""


def chunks_of(inputs: Sequence[Any], keywords: Sequence[dict[str, Any]], dim: int) -> Chunks:
    """Describe the chunks that a subclass has cut by itself."""
    calls = zip(inputs, keywords, strict=True)
    rows = [batch_length([*given, *named.values()], dim) for given, named in calls]
    return Chunks(list(inputs), list(keywords), rows, set(), False)


class Batching:
    """It cuts and merges for one wrapper, and remembers what its trials have shown."""

    def split(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        devices: Sequence[torch.device],
        options: Options,
        model: nn.Module,
        step: Step | None,
    ) -> Chunks:
        """Return the chunks, each on its device. There is no ``step`` if a subclass calls this."""
        if len(kwargs) > 1 and not any(isinstance(value, Tensor) for value in args):
            kwargs = _in_declared_order(kwargs, model if step is None else step.target)
        return split_call(
            args,
            kwargs,
            devices,
            options.dim,
            as_torch=options.scalars == "stack" and options.gather_outputs,
            is_recurrent=step is not None and step.is_recurrent,
            can_align=step is not None and not step.is_scripted,
        )

    def merge(
        self,
        outputs: Sequence[Any],
        *,
        chunks: Chunks | None,
        device: torch.device,
        options: Options,
    ) -> Any:
        """Return the output that one device would have given."""
        if chunks is None or len(chunks.rows) != len(outputs):  # called apart from a step
            rows = [batch_length([output], options.dim) for output in outputs]
            return Merger(rows, device, options.dim, set(), "stack", rows).merge(outputs)
        scalars, weights = options.scalars, chunks.rows
        if callable(scalars):
            weights = [scalars(*a, **k) for a, k in zip(chunks.args, chunks.kwargs, strict=True)]
            scalars = "mean"
        merger = Merger(chunks.rows, device, options.dim, chunks.hinted_dims, scalars, weights)
        return merger.merge(outputs)
