"""Gives a pipeline to every model that accelerate, or transformers through it, spreads out."""

import contextlib
import weakref
from collections.abc import Callable, Iterator

from torch import nn

from pydevsync._patches import Patch, applied, wrapped_in_place
from pydevsync._pipeline import stages
from pydevsync._pipeline.enabling import disable_pipeline, enable_pipeline, pipeline_of

_micro_batches: int | None = None
# The models that got their pipeline here, and not from the program.
_pipelined_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def _dispatch_model(
    dispatch_model: Callable[..., nn.Module], *args: object, **kwargs: object
) -> nn.Module:
    model = dispatch_model(*args, **kwargs)
    has_own_pipeline = pipeline_of(model) is not None and model not in _pipelined_models
    if len(stages.accelerators_of(model)) > 1 and not has_own_pipeline:
        enable_pipeline(model, micro_batches=_micro_batches)
        _pipelined_models.add(model)
    return model


PATCHES = (
    Patch(
        owner="accelerate.big_modeling",
        name="dispatch_model",
        reason="Every device map is applied through it.",
        feature="the pipeline of each model with a device map",
        value=_dispatch_model,
        method=wrapped_in_place,
    ),
)


@contextlib.contextmanager
def pipelined(micro_batches: int | None) -> Iterator[None]:
    """Give a pipeline to the models that are dispatched in the block, until it ends."""
    global _micro_batches
    _micro_batches = micro_batches
    try:
        with applied(PATCHES):
            yield
    finally:
        for model in list(_pipelined_models):
            disable_pipeline(model)
        _pipelined_models.clear()
