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
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import LossOptions


class _Edge(NamedTuple):
    """A node of the autograd graph, and which of its forward outputs a gradient belongs to."""

    node: Node
    output_index: int


def _edges_to_base(logits: Tensor) -> list[_Edge] | None:
    """Follow the nodes of a chain of views to the one that wrote the logits' memory.

    Returns None if that memory is a parameter's, or if the chain cannot be followed.
    """
    base = _torch_private.base_of(logits)
    if logits.grad_fn is None or isinstance(base, torch.nn.Parameter):
        return None
    if base.is_leaf and base.requires_grad:
        return None
    first_edge = _Edge(logits.grad_fn, logits.output_nr)
    edges = [first_edge]
    while edges[-1].node is not base.grad_fn:
        node = edges[-1].node
        inputs = [_Edge(other, index) for other, index in node.next_functions if other is not None]
        if len(inputs) == 1:
            edges.append(inputs[0])
            continue
        if base.grad_fn is not None:
            return None
        # A custom function can return a view of a buffer that autograd does not know. The chain
        # then never reaches the base, and ends at a leaf or at a node with several inputs.
        leaf = None if inputs else getattr(node, "variable", None)
        is_parameter = leaf is not None and memory.share_storage([leaf, logits])
        return None if is_parameter else [first_edge]
    return edges


def _has_other_views(logits: Tensor) -> bool:
    """Return whether the logits are part of a tensor, and a write would spoil another view."""
    base = _torch_private.base_of(logits)
    own_uses = 2  # the base's Python object, and the logits as its view
    return logits.numel() < base.numel() and _torch_private.tensor_use_count(base) > own_uses


def _has_other_users(logits: Tensor) -> bool:
    """Return whether a node has saved the logits, or another tensor has their memory."""
    base = _torch_private.base_of(logits)
    own_tensors = 1 if base is logits else 2
    own_storage_uses = own_tensors + 1  # the storage's Python object counts too
    return (
        _torch_private.tensor_use_count(logits) > 1
        or _torch_private.tensor_use_count(base) > own_tensors
        or _torch_private.storage_use_count(logits.untyped_storage()) > own_storage_uses
    )


class Overwrite:
    """The permission to write a gradient over some logits.

    Args:
        producer: The node of the operation that wrote the logits' memory.

    Attributes:
        in_forward: Whether they may be given up during the call, and not only in backward.
    """

    def __init__(self, logits: Tensor, producer: Node, options: LossOptions) -> None:
        base = _torch_private.base_of(logits)
        self._caller = options.caller
        self._weak_tensors = weakref.ref(logits), weakref.ref(base)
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
        self._edges: list[_Edge] = []
        self._gradient: Tensor | None = None

    def record_gradient_path(self, logits: Tensor) -> None:
        """Note the nodes between the producer and ``logits``, the view that the kernels get."""
        edges = _edges_to_base(logits)
        self._edges = [] if edges is None else edges

    def delay_backward(self, node: Node) -> None:
        """Make autograd run the loss's node as late as it can: just before the logits' own."""
        number = min(self._producer_number, _torch_private.sequence_number(node))
        _torch_private.set_sequence_number(node, number)

    def can_write_in_backward(self) -> bool:
        """Return whether the backward pass that is running may write over the logits.

        A retained graph may have a second pass, through another node that reads them.
        """
        return self._is_newest or not _torch_private.backward_retains_graph()

    def watch_for_readers(self, gradient: Tensor, *, was_written_in_forward: bool) -> None:
        """Check, as ``gradient`` goes to the logits' producer, that nothing else has read them."""
        if torch.compiler.is_compiling():
            return
        self._gradient = gradient
        self._was_written_in_forward = was_written_in_forward
        self._pass_id = _torch_private.backward_pass_id()
        self._next_number = _torch_private.next_sequence_number()
        self._reference_counts = self._count_references()
        # The nodes will hold this object, so it must let go of them.
        edges = self._edges
        self._edges = []
        for edge in edges:
            check = functools.partial(self._check_arriving_gradient, edge.output_index)
            edge.node.register_prehook(check)
        view_edges = edges[:-1]  # the last is the producer's
        for edge in view_edges:
            edge.node.register_hook(self._follow_gradient)

    def _count_references(self) -> list[int]:
        """Return Python's reference counts of the logits and of their base."""
        tensors = [reference() for reference in self._weak_tensors]
        return [0 if tensor is None else sys.getrefcount(tensor) for tensor in tensors]

    def _follow_gradient(self, grad_inputs: Sequence[Tensor | None], _: object) -> None:
        """Take the gradient that leaves a view's node as the one that the next node should get."""
        present = (gradient for gradient in grad_inputs if gradient is not None)
        self._gradient = next(present, None)

    def _may_have_been_read(self) -> bool:
        """Return whether there is a sign that another node has read the logits since the write."""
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

    def _check_arriving_gradient(
        self, output_index: int, grad_outputs: Sequence[Tensor | None]
    ) -> None:
        """Raise if another gradient has been added to ours, and may come from a late read."""
        ours = self._gradient
        self._gradient = None
        arrived = grad_outputs[output_index]
        if arrived is not None and arrived is not ours and self._may_have_been_read():
            mode = "'forward'" if self._was_written_in_forward else "True"
            fix = "inplace=True" if self._was_written_in_forward else "inplace=False"
            raise RuntimeError(
                f"{self._caller}: with inplace={mode} the logits were overwritten by their "
                "gradient, but another operation, such as a checkpoint, has used them since. This "
                f"backward pass has been stopped, and its gradients are not valid. Pass {fix}."
            )


def _permit_overwrite(logits: Tensor, options: LossOptions) -> Overwrite | None:
    if not (logits.requires_grad and logits.numel() > 0 and memory.has_one_address_each(logits)):
        return None
    edges = _edges_to_base(logits)
    if edges is None or _has_other_views(logits):
        return None
    if any(_torch_private.saved_through_hooks(edge.node) for edge in edges):
        return None
    return Overwrite(logits, producer=edges[-1].node, options=options)


def permit_overwrites(
    shards: Sequence[Tensor], other_operands: Sequence[object], options: LossOptions
) -> list[Overwrite | None]:
    """Return for each shard of the logits the permission to overwrite it, if that is safe.

    Call it before making any view of the shards.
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
    other_tensors = [value for value in other_operands if isinstance(value, Tensor)]
    if not all(map(memory.is_dense, [*shards, *other_tensors])):
        return refused
    if not all(map(memory.holds_its_values, shards)):
        return refused
    if memory.share_storage(shards):
        return refused
    if any(memory.share_storage([*shards, other]) for other in other_tensors):
        return refused
    return [_permit_overwrite(shard, options) for shard in shards]
