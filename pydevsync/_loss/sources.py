"""Where a loss gets its logits: what the pipeline asks of a source, and the simplest one."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import LossOptions, Rows
from pydevsync._loss import ops
from pydevsync._loss.buffers import prepare_buffer
from pydevsync._loss.inplace import Overwrite
from pydevsync._loss.objectives import Objective
from pydevsync._loss.teacher import Teacher
from pydevsync._loss.validation import LogitsInfo, check_floating, resolve_dim
from pydevsync._transport.links import move

OptionalTensors = Sequence[Tensor | None]


class Target(NamedTuple):
    """What the logits of one shard are scored against. All but a teacher is on their device."""

    values: Tensor
    weight: Tensor | None
    first_class: int
    total_classes: int
    teacher: Teacher | None = None

    def rows(self, logits: Tensor) -> Rows:
        """Return the rows of stored logits. A teacher has stored logits too."""
        teacher = None if self.teacher is None else self.teacher.values
        return Rows(logits, self.values, self.weight, self.first_class, self.total_classes, teacher)


class Source(Protocol):
    """Supplies logits. A list of gradients has one entry for each of its ``tensors()``."""

    def operands(self) -> dict[str, object]:
        """Return the caller's arguments, by the names that errors use."""

    def check(self, options: LossOptions) -> LogitsInfo:
        """Describe the logits, or raise if the operands, which are tensors, cannot make any."""

    def place(
        self, target: Tensor, info: LogitsInfo, dtype: torch.dtype, options: LossOptions
    ) -> tuple["Source", Tensor]:
        """Return a source with its classes last, and the target for its rows on its device.

        ``target`` may lack the last position, whose logits are then dropped. ``dtype`` is the
        loss's. All the methods below are for a source that has been placed.
        """

    def tensors(self) -> OptionalTensors:
        """Return the inputs of the autograd node."""

    def with_tensors(self, tensors: Sequence[Any]) -> "Source":
        """Return the same source on other tensors, which may all be None."""

    def logits(self, target: Tensor, options: LossOptions) -> Tensor:
        """Return the whole logits, by differentiable torch operations."""

    def stats(self, objective: Objective, target: Target, options: LossOptions) -> Tensor:
        """Return the objective's statistics."""

    def gradients(
        self,
        objective: Objective,
        target: Target,
        saved: Tensor,
        factor: Tensor,
        options: LossOptions,
    ) -> OptionalTensors:
        """Return the gradients, in the backward pass."""

    def gains_by_gradients_in_forward(self, target: Target) -> bool:
        """Whether a reduced loss of whole rows should use the next two in place of the last two."""

    def stats_and_gradients(
        self, objective: Objective, target: Target, factor: Tensor, options: LossOptions
    ) -> tuple[Tensor, OptionalTensors]:
        """Return the statistics, and what ``scaled_gradients`` needs to finish the gradients."""

    def scaled_gradients(
        self, held: OptionalTensors, target: Target, scale: Tensor, options: LossOptions
    ) -> OptionalTensors:
        """Return the gradients of the forward pass, multiplied by one value."""


@dataclasses.dataclass(frozen=True, eq=False)
class Logits:
    """Logits that are stored in a tensor."""

    values: Tensor
    name: str = "input"
    overwrite: Overwrite | None = None

    def operands(self) -> dict[str, object]:
        return {self.name: self.values}

    def check(self, options: LossOptions) -> LogitsInfo:
        values = self.values
        check_floating(options.caller, self.name, values)
        # As in torch, the default also serves a single row of logits.
        class_dim = 0 if values.dim() == 1 and options.class_dim == 1 else options.class_dim
        class_dim = resolve_dim(options.caller, "class_dim", class_dim, values.shape)
        return LogitsInfo(tuple(values.shape), values.dtype, values.device, class_dim)

    def place(
        self, target: Tensor, info: LogitsInfo, dtype: torch.dtype, options: LossOptions
    ) -> tuple[Source, Tensor]:
        values = self.values
        is_soft = target.is_floating_point()
        target = move(target if is_soft else target.contiguous(), values.device)
        if info.class_dim != values.dim() - 1:
            values = values.movedim(info.class_dim, -1)
        if is_soft and options.shift:
            values = values[..., : target.shape[-2], :]
        if dtype == torch.float64:
            values = values.double()
        if values.dim() > memory.MAX_ROW_DIMS + 1:
            values = values.flatten(0, -2)
            target = target.flatten(0, -2) if is_soft else target.flatten()
        if self.overwrite is not None:
            self.overwrite.follow(values)
        return Logits(values, self.name, self.overwrite), target

    def tensors(self) -> OptionalTensors:
        return (self.values,)

    def with_tensors(self, tensors: Sequence[Any]) -> Source:
        return Logits(tensors[0], self.name, self.overwrite)

    def logits(self, target: Tensor, options: LossOptions) -> Tensor:
        return self.values

    def stats(self, objective: Objective, target: Target, options: LossOptions) -> Tensor:
        return objective.stats(target.rows(self.values), options)

    def gradients(
        self,
        objective: Objective,
        target: Target,
        saved: Tensor,
        factor: Tensor,
        options: LossOptions,
    ) -> OptionalTensors:
        rows = target.rows(self.values)
        if self.overwrite is None or not self.overwrite.holds_in_backward():
            return (objective.gradient(rows, saved, factor, options),)
        gradient = objective.gradient_over_logits(rows, saved, factor, options)
        self.overwrite.watch(gradient, was_written_in_forward=False)
        return (gradient,)

    def gains_by_gradients_in_forward(self, target: Target) -> bool:
        # A float16 gradient underflows before a GradScaler's factor arrives.
        if self.values.dtype == torch.float16:
            return False
        if self.overwrite is not None:
            return self.overwrite.in_forward
        if target.teacher is None or target.teacher.values.device == self.values.device:
            return False
        # The teacher's logits then travel only once. A checkpoint would repeat all of it.
        return not (_torch_private.is_traced() or _torch_private.has_saved_tensor_hooks())

    def stats_and_gradients(
        self, objective: Objective, target: Target, factor: Tensor, options: LossOptions
    ) -> tuple[Tensor, OptionalTensors]:
        rows = target.rows(self.values)
        if self.overwrite is None:
            gradient = prepare_buffer(torch.empty_like(self.values))
            return objective.stats_and_gradient_(gradient, rows, factor, options), (gradient,)
        stats = objective.stats_and_gradient_(self.values, rows, factor, options)
        torch.autograd.graph.increment_version(self.values)
        return stats, ()

    def scaled_gradients(
        self, held: OptionalTensors, target: Target, scale: Tensor, options: LossOptions
    ) -> OptionalTensors:
        if self.overwrite is None:
            ops.scale_(held[0], scale, options=options)
            return held
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{options.caller}: with inplace='forward' the logits are gone, so backward cannot "
                "take create_graph=True. Pass inplace=True or False."
            )
        if _torch_private.is_batched_gradient(scale) or _torch_private.is_transforming():
            scaled = (self.values * scale.unsqueeze(-1)).to(self.values.dtype)
            gradient = scaled.where(self.values != 0, 0)
        else:
            ops.scale_(self.values, scale, options=options)
            # Whoever gets the gradient may change it, so a second backward pass must raise.
            torch.autograd.graph.increment_version(self.values)
            gradient = self.values.detach()
        self.overwrite.watch(gradient, was_written_in_forward=True)
        return (gradient,)
