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
from pydevsync._loss.function import OptionalTensors
from pydevsync._loss.inplace import Overwrite
from pydevsync._loss.objectives import KernelObjective
from pydevsync._loss.teacher import Teacher
from pydevsync._loss.validation import LogitsInfo, check_floating, resolve_dim
from pydevsync._transport.links import move


class Target(NamedTuple):
    """What the logits of one shard are scored against. All but the teacher is on their device.

    Attributes:
        values: The labels of the shard's rows, or the probabilities of its rows and classes.
        weight: The weights of the shard's own classes.
        first_class: The index, among all ``total_classes``, of the shard's first class.
    """

    values: Tensor
    weight: Tensor | None
    first_class: int
    total_classes: int
    teacher: Teacher | None = None

    def with_logits(self, logits: Tensor) -> Rows:
        """Return this target with stored logits, as the back ends take them.

        A teacher's values are passed on as its logits.
        """
        teacher = None if self.teacher is None else self.teacher.values
        return Rows(logits, self.values, self.weight, self.first_class, self.total_classes, teacher)


class Source(Protocol):
    """Supplies the logits of one shard, and carries their gradient to its own tensors.

    The pipeline calls ``operands``, ``check`` and ``place``, in that order. The other methods are
    for the source that ``place`` returns. The kernels then run on one of two schedules:

    - Usually ``stats`` runs in the forward pass, and ``gradients`` in the backward pass.
    - If ``prefers_gradients_in_forward``, the forward pass runs ``stats_and_gradients`` with the
      factor that it expects. The backward pass only corrects that, with ``scale_gradients``.

    A list of gradients has one entry for each of ``tensors()``. ``KernelObjective`` explains
    ``stats``, ``saved`` and ``factor``.
    """

    def operands(self) -> dict[str, object]:
        """Return the caller's arguments, by the names that errors use."""

    def check(self, options: LossOptions) -> LogitsInfo:
        """Describe the logits, or raise if the operands, which are tensors, cannot give any."""

    def place(
        self, target: Tensor, info: LogitsInfo, dtype: torch.dtype, options: LossOptions
    ) -> tuple["Source", Tensor]:
        """Return a source with its classes last, and the target for its rows on its device.

        Args:
            target: It may lack the last position, whose logits are then dropped.
            info: What ``check`` returned.
            dtype: The dtype of the loss.
        """

    def tensors(self) -> OptionalTensors:
        """Return the inputs of the autograd node."""

    def with_tensors(self, tensors: Sequence[Any]) -> "Source":
        """Return the same source on other tensors, which may all be None."""

    def whole_logits(self, target: Tensor, options: LossOptions) -> Tensor:
        """Return all of the logits, by differentiable torch operations."""

    def stats(self, objective: KernelObjective, target: Target, options: LossOptions) -> Tensor:
        """Return the objective's statistics."""

    def gradients(
        self,
        objective: KernelObjective,
        target: Target,
        saved: Tensor,
        factor: Tensor,
        options: LossOptions,
    ) -> OptionalTensors:
        """Return the gradients, in the backward pass."""

    def prefers_gradients_in_forward(self, target: Target) -> bool:
        """Return whether a reduced loss of whole rows should compute its gradients in forward."""

    def stats_and_gradients(
        self, objective: KernelObjective, target: Target, factor: Tensor, options: LossOptions
    ) -> tuple[Tensor, OptionalTensors]:
        """Return the statistics, and what ``scale_gradients`` needs to finish the gradients."""

    def scale_gradients(
        self, unscaled: OptionalTensors, target: Target, scale: Tensor, options: LossOptions
    ) -> OptionalTensors:
        """Return the gradients of the forward pass times one value. It may use up ``unscaled``."""


@dataclasses.dataclass(frozen=True, eq=False)
class Logits:
    """The source of logits that are stored in a tensor.

    Attributes:
        name: What errors call the tensor.
        overwrite: The permission to write the gradient over the logits, if there is one.
    """

    values: Tensor
    name: str = "input"
    overwrite: Overwrite | None = None

    def operands(self) -> dict[str, object]:
        return {self.name: self.values}

    def check(self, options: LossOptions) -> LogitsInfo:
        values = self.values
        check_floating(options.caller, self.name, values)
        class_dim = options.class_dim
        if values.dim() == 1 and class_dim == 1:
            class_dim = 0  # as in torch, the default also takes a single row of logits
        class_dim = resolve_dim(options.caller, "class_dim", class_dim, values.shape)
        return LogitsInfo(tuple(values.shape), values.dtype, values.device, class_dim)

    def place(
        self, target: Tensor, info: LogitsInfo, dtype: torch.dtype, options: LossOptions
    ) -> tuple[Source, Tensor]:
        values = self.values
        has_probabilities = target.is_floating_point()
        if not has_probabilities:
            target = target.contiguous()
        target = move(target, values.device)
        if info.class_dim != values.dim() - 1:
            values = values.movedim(info.class_dim, -1)
        if has_probabilities and options.shift:
            values = values[..., : target.shape[-2], :]
        if dtype == torch.float64:
            values = values.double()
        if values.dim() > memory.MAX_ROW_DIMS + 1:
            values = values.flatten(0, -2)
            target = target.flatten(0, -2) if has_probabilities else target.flatten()
        if self.overwrite is not None:
            self.overwrite.record_gradient_path(values)
        return Logits(values, self.name, self.overwrite), target

    def tensors(self) -> OptionalTensors:
        return (self.values,)

    def with_tensors(self, tensors: Sequence[Any]) -> Source:
        (values,) = tensors
        return Logits(values, self.name, self.overwrite)

    def whole_logits(self, target: Tensor, options: LossOptions) -> Tensor:
        return self.values

    def stats(self, objective: KernelObjective, target: Target, options: LossOptions) -> Tensor:
        return objective.stats(target.with_logits(self.values), options)

    def gradients(
        self,
        objective: KernelObjective,
        target: Target,
        saved: Tensor,
        factor: Tensor,
        options: LossOptions,
    ) -> OptionalTensors:
        rows = target.with_logits(self.values)
        if self.overwrite is None or not self.overwrite.can_write_in_backward():
            return (objective.gradient(rows, saved, factor, options),)
        gradient = objective.gradient_over_logits(rows, saved, factor, options)
        self.overwrite.watch_for_readers(gradient, was_written_in_forward=False)
        return (gradient,)

    def prefers_gradients_in_forward(self, target: Target) -> bool:
        # A float16 gradient underflows before a GradScaler's factor arrives.
        if self.values.dtype == torch.float16:
            return False
        if self.overwrite is not None:
            return self.overwrite.in_forward
        if target.teacher is None or target.teacher.values.device == self.values.device:
            return False
        # The teacher's logits then travel only once. A checkpoint would repeat all the work.
        return not (_torch_private.is_traced() or _torch_private.has_saved_tensor_hooks())

    def stats_and_gradients(
        self, objective: KernelObjective, target: Target, factor: Tensor, options: LossOptions
    ) -> tuple[Tensor, OptionalTensors]:
        rows = target.with_logits(self.values)
        if self.overwrite is None:
            gradient = prepare_buffer(torch.empty_like(self.values))
            stats = objective.stats_and_gradient_(gradient, rows, factor, options)
            return stats, (gradient,)
        stats = objective.stats_and_gradient_(self.values, rows, factor, options)
        torch.autograd.graph.increment_version(self.values)
        return stats, ()

    def scale_gradients(
        self, unscaled: OptionalTensors, target: Target, scale: Tensor, options: LossOptions
    ) -> OptionalTensors:
        if self.overwrite is None:
            (gradient,) = unscaled
            assert gradient is not None
            ops.scale_(gradient, scale, options=options)
            return (gradient,)

        # The forward pass has written the gradient over ``self.values``.
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{options.caller}: with inplace='forward' the logits are gone, so backward cannot "
                "take create_graph=True. Pass inplace=True or False."
            )
        if _torch_private.is_batched_gradient(scale) or _torch_private.is_transforming():
            scaled = (self.values * scale.unsqueeze(-1)).to(self.values.dtype)
            # As in the kernel, zeros stay zeros even if the scale is not finite.
            gradient = scaled.where(self.values != 0, 0)
        else:
            ops.scale_(self.values, scale, options=options)
            # Whoever gets the gradient may change it, so a second backward pass must raise.
            torch.autograd.graph.increment_version(self.values)
            gradient = self.values.detach()
        self.overwrite.watch_for_readers(gradient, was_written_in_forward=True)
        return (gradient,)
