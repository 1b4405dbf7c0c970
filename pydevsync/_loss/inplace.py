"""Decides whether a gradient may take the place of its logits, and catches a late reader.

A write raises the logits' version, so an operation that saved them in the usual way makes autograd
raise. A checkpoint and a saved-tensor hook compare no versions, and autograd cannot list them. So:

1. Logits that are a parameter, share memory with another operand, or were saved through a hook by
   the operation that made them are left alone.
2. A write in backward waits until all that was computed after the logits has been differentiated.
3. A write in forward is put off to backward if another tensor or node may still use the logits.
4. If a gradient from elsewhere reaches the logits after the write, and there is a sign that they
   were read for it, backward raises.
"""

import functools
import sys
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import LossOptions

Edge = tuple[Node, int]  # a node, and which of its outputs


def _edges_to_base(logits: Tensor) -> list[Edge] | None:
    """Follow the nodes of a chain of views to the one that wrote the logits' memory.

    Returns None if that memory is a parameter's, or if the chain cannot be followed.
    """
    base = _torch_private.base_of(logits)
    if logits.grad_fn is None or isinstance(base, torch.nn.Parameter):
        return None
    if base.is_leaf and base.requires_grad:
        return None
    edges = [(logits.grad_fn, logits.output_nr)]
    while edges[-1][0] is not base.grad_fn:
        inputs = [(node, output) for node, output in edges[-1][0].next_functions if node]
        # A custom function can return a view of a buffer that autograd does not know.
        if base.grad_fn is None and not inputs:
            leaf = getattr(edges[-1][0], "variable", None)
            is_parameter = leaf is not None and memory.share_storage([leaf, logits])
            return None if is_parameter else edges[:1]
        if len(inputs) != 1:
            return edges[:1] if base.grad_fn is None else None
        edges.append(inputs[0])
    return edges


def _has_other_views(logits: Tensor) -> bool:
    """Whether the logits are part of a tensor, and a write would spoil another view of it."""
    base = _torch_private.base_of(logits)
    return logits.numel() < base.numel() and _torch_private.tensor_use_count(base) > 2


def _has_other_users(logits: Tensor) -> bool:
    """Whether a node has saved the logits, or another tensor has their memory."""
    base = _torch_private.base_of(logits)
    tensors = 1 if base is logits else 2
    return (
        _torch_private.tensor_use_count(logits) > 1
        or _torch_private.tensor_use_count(base) > tensors
        or _torch_private.storage_use_count(logits.untyped_storage()) > tensors + 1
    )


class Overwrite:
    """The permission to write a gradient over some logits.

    Attributes:
        in_forward: Whether they may be given up during the call, and not only in backward.
    """

    def __init__(self, logits: Tensor, producer: Node, options: LossOptions) -> None:
        base = _torch_private.base_of(logits)
        self._caller = options.caller
        self._tensors = weakref.ref(logits), weakref.ref(base)
        self._producer_number = _torch_private.sequence_number(producer)
        # If autograd has recorded nothing since the logits, no other node has used them yet.
        newest = _torch_private.next_sequence_number() - 1
        self._is_newest = logits.grad_fn is not None and (
            _torch_private.sequence_number(logits.grad_fn) == newest
        )
        self.in_forward = (
            options.inplace == "forward"
            and (self._is_newest or not _has_other_users(logits))
            and not _torch_private.has_gradient_hooks(logits)
            and not _torch_private.has_gradient_hooks(base)
        )
        self._edges: list[Edge] = []
        self._gradient: Tensor | None = None

    def follow(self, logits: Tensor) -> None:
        """Note the way that the gradient will take from the view that the kernels get."""
        self._edges = _edges_to_base(logits) or []

    def delay(self, node: Node) -> None:
        """Make autograd run the loss's node as late as it can: just before the logits' own."""
        number = min(self._producer_number, _torch_private.sequence_number(node))
        _torch_private.set_sequence_number(node, number)

    def holds_in_backward(self) -> bool:
        """Whether to write now. A retained graph may have a second pass, through another node."""
        return self._is_newest or not _torch_private.backward_retains_graph()

    def watch(self, gradient: Tensor, *, was_written_in_forward: bool) -> None:
        """Check, as ``gradient`` goes to the logits' producer, that nothing else has read them."""
        if torch.compiler.is_compiling():
            return
        self._gradient = gradient
        self._was_written_in_forward = was_written_in_forward
        self._pass_id = _torch_private.backward_pass_id()
        self._next_number = _torch_private.next_sequence_number()
        self._reference_counts = self._count_references()
        # The nodes will hold this object, so it must let go of them.
        edges, self._edges = self._edges, []
        for node, output in edges:
            node.register_prehook(functools.partial(self._check, output))
        for node, _ in edges[:-1]:
            node.register_hook(self._pass_on)

    def _count_references(self) -> list[int]:
        tensors = [reference() for reference in self._tensors]
        return [0 if tensor is None else sys.getrefcount(tensor) for tensor in tensors]

    def _pass_on(self, grad_inputs: Sequence[Tensor | None], _: object) -> None:
        self._gradient = next((each for each in grad_inputs if each is not None), None)

    def _may_have_been_read(self) -> bool:
        if _torch_private.backward_pass_id() != self._pass_id:
            return True
        # A checkpoint makes new nodes when it computes its function again.
        if _torch_private.next_sequence_number() != self._next_number:
            return True
        if not self._was_written_in_forward:
            return False
        # The other node is younger than the write, or else it may have held the logits through a
        # hook. Then it has let go of them by now, unless the graph is retained.
        counts = zip(self._count_references(), self._reference_counts, strict=True)
        was_released = any(now < before for now, before in counts)
        return self._is_newest or was_released or _torch_private.backward_retains_graph()

    def _check(self, output: int, grad_outputs: Sequence[Tensor | None]) -> None:
        ours, self._gradient = self._gradient, None
        arrived = grad_outputs[output]
        if arrived is not None and arrived is not ours and self._may_have_been_read():
            mode = "'forward'" if self._was_written_in_forward else "True"
            fix = "inplace=True" if self._was_written_in_forward else "inplace=False"
            raise RuntimeError(
                f"{self._caller}: with inplace={mode} the logits were overwritten by their "
                "gradient, but another operation, such as a checkpoint, has used them since. This "
                f"backward pass has been stopped, and its gradients are not valid. Pass {fix}."
            )


def _permit(logits: Tensor, options: LossOptions) -> Overwrite | None:
    if not (logits.requires_grad and logits.numel() and memory.has_one_address_each(logits)):
        return None
    edges = _edges_to_base(logits)
    if edges is None or _has_other_views(logits):
        return None
    if any(_torch_private.saved_through_hooks(node) for node, _ in edges):
        return None
    return Overwrite(logits, edges[-1][0], options)


def permit_overwrites(
    shards: Sequence[Tensor], others: Sequence[object], options: LossOptions
) -> list[Overwrite | None]:
    """Return for each shard of the logits the permission to overwrite it, if that is safe.

    Call it before making any view of the shards. ``others`` are the loss's other operands.
    """
    refused: list[Overwrite | None] = [None] * len(shards)
    if (
        not (options.inplace and torch.is_grad_enabled())
        or torch.compiler.is_compiling()
        or _torch_private.is_transforming()
        or _torch_private.has_saved_tensor_hooks()
        or not _torch_private.supports(_torch_private.Feature.INPLACE_LOSS)
    ):
        return refused
    tensors = [value for value in others if isinstance(value, Tensor)]
    if not all(map(memory.is_dense, [*shards, *tensors])):
        return refused
    if not all(map(memory.holds_its_values, shards)):
        return refused
    if memory.share_storage(shards) or any(memory.share_storage([*shards, t]) for t in tensors):
        return refused
    return [_permit(shard, options) for shard in shards]
