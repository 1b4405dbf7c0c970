"""One call of a pipelined module, with all that the check and the real run both need of it."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pydevsync._batches import split_rules, stated
from pydevsync._batches.hints import without_hints
from pydevsync._batches.merge_rules import Shape
from pydevsync._batches.split_rules import Arguments, Dims, SplitSpec
from pydevsync._parallel.calls import Call
from pydevsync._pipeline.options import CALLER, Options, count_micro_batches


@dataclasses.dataclass
class Step:
    """A call that may be split into micro-batches.

    Attributes:
        inner: The module's ``forward`` without the pipeline.
        devices: The module's accelerators, in the order of its weights.
        floating_shapes: The shapes of the call's floating-point tensors.
    """

    module: nn.Module
    inner: Callable[..., object]
    options: Options
    call: Call
    devices: list[torch.device]
    floating_shapes: set[Shape]

    def forward(self, chunk: Arguments) -> object:
        """Run the module on a chunk, and return its output with the hints of ``out_dims``."""
        args, kwargs = self.call.unpack(chunk)
        output = self.inner(*args, **kwargs)
        if self.options.out_dims is None:
            return output
        return stated.with_hints(output, self.options.out_dims, caller=CALLER, path="output")

    def split_spec(self, dims: Dims | None = None) -> SplitSpec:
        """Return the spec with the dimensions that a check has found, or else the default spec."""
        arguments = self.call.arguments
        dim = self.options.dim
        if not dims:
            return split_rules.default_spec(arguments, dim)
        batch, _ = split_rules.default_batch(arguments, dim)
        return split_rules.make_spec(arguments, dim=dim, batch=batch, overrides=dims)

    def micro_batch_count(self, spec: SplitSpec) -> int:
        return count_micro_batches(
            spec,
            requested=self.options.micro_batches,
            device_count=len(self.devices),
            floating_shapes=self.floating_shapes,
        )

    def weight_of(self, chunk: Arguments) -> float | Tensor:
        """Return the weight that the function in the option ``scalars`` gives to a chunk."""
        assert callable(self.options.scalars)
        args, kwargs = self.call.unpack(chunk)
        return self.options.scalars(*args, **kwargs)


def run_uncut(inner: Callable[..., object], call: Call) -> object:
    """Run a call in one piece, without its hints."""
    args, kwargs = call.unpack(without_hints(call.arguments))
    return inner(*args, **kwargs)
