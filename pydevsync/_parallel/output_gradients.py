"""Lets one merged output be differentiated by another, as on one device.

In each replica a picture depends on its code, but the merged picture does not depend on the merged
code, which is a copy. So each of them passes through a node, and the nodes are linked::

    replicas' codes ----> merged code ----> [node] ----> code
           |                                               |
           v                                               v
    replicas' pictures -> merged picture -------------> [node] ----> picture

An ordinary backward pass sends nothing along a link. If the code's gradient is asked for, the
picture's node finds it in the replicas' graphs and sends it to the code. The code's node takes that
share off again before it passes the rest down, since the weights get it through the picture.
"""

import dataclasses
import sys
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from pydevsync import _torch_private, _tree
from pydevsync._batches.hints import without_hints
from pydevsync._collectives import functions
from pydevsync._parallel.calls import CALLER

_MAX_LAYOUTS = 64


@dataclasses.dataclass
class _Share:
    """The part of an output's gradient that comes from other outputs, in one backward pass."""

    pass_id: int
    waiting: Tensor | None = None
    sent: Tensor | None = None


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total + term


class _Output:
    """What a node knows of its output. It holds no tensor, so it keeps no memory."""

    def __init__(self, merged: Tensor, pieces: Sequence[Tensor]) -> None:
        self.edge = get_gradient_edge(merged)
        self.device = merged.device
        self.dtype = merged.dtype
        self.cat_dim = _cat_dim(merged, pieces)
        self.piece_shapes = [piece.shape for piece in pieces]
        self.piece_edges = [get_gradient_edge(piece) for piece in pieces]
        self.visible: weakref.ref[Tensor] | None = None
        self._share: weakref.ref[_Share] | None = None

    def is_observed(self) -> bool:
        tensor = None if self.visible is None else self.visible()
        if tensor is None:
            return False
        return tensor.retains_grad or _torch_private.has_gradient_hooks(tensor)

    def share(self) -> _Share | None:
        share = None if self._share is None else self._share()
        if share is None or share.pass_id != _torch_private.backward_pass_id():
            return None
        return share

    def receive(self, gradients: Sequence[Tensor | None]) -> None:
        """Merge the gradients of the pieces, and hold them until a link sends them."""
        if self.cat_dim is None or all(gradient is None for gradient in gradients):
            return
        pieces = [
            torch.zeros(shape, dtype=self.dtype, device=self.device) if given is None else given
            for given, shape in zip(gradients, self.piece_shapes, strict=True)
        ]
        share = self.share()
        if share is None:
            share = _Share(_torch_private.backward_pass_id())
            # A strong reference would close a cycle through the graph of a gradient.
            _torch_private.keep_until_backward_ends(share)
            self._share = weakref.ref(share)
        share.waiting = _add(share.waiting, functions.gather(pieces, self.device, dim=self.cat_dim))

    def send(self) -> Tensor | None:
        share = self.share()
        if share is None or share.waiting is None:
            return None
        gradient = share.waiting
        share.sent = _add(share.sent, gradient)
        share.waiting = None
        return gradient

    def without_share(self, gradient: Tensor | None) -> Tensor | None:
        share = self.share()
        if gradient is None or share is None or share.sent is None:
            return gradient
        return None if gradient is share.sent else gradient - share.sent


def _cat_dim(merged: Tensor, pieces: Sequence[Tensor]) -> int | None:
    """Return the dimension along which the pieces were concatenated, if they were."""
    if any(piece.dim() != merged.dim() for piece in pieces):
        return None
    for dim, size in enumerate(merged.shape):
        if size > 0 and sum(piece.shape[dim] for piece in pieces) == size:
            return dim
    return None


def _linked_nodes(node: Any) -> list[Any]:
    return [linked for linked, _ in node.next_functions[1:]]


def _earlier_nodes(node: Any) -> list[Any]:
    found: dict[Any, None] = {}
    waiting = _linked_nodes(node)
    while waiting:
        earlier = waiting.pop()
        if earlier not in found:
            found[earlier] = None
            waiting += _linked_nodes(earlier)
    return list(found)


def _nodes_asked_of_grad() -> set[Node | None]:
    """Return the nodes of the ``inputs`` of every ``torch.autograd.grad`` that is in progress.

    The engine does not say whether it takes the gradient of a node that it also runs. The caller
    does, but it waits on another thread while the engine works on an accelerator.
    """
    # ``t_inputs`` are the tensors among ``inputs``, which itself may be a spent iterator.
    return {
        tensor.grad_fn
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
        if frame.f_globals is vars(torch.autograd) and frame.f_code.co_name == "grad"
        for tensor in frame.f_locals.get("t_inputs", ())
    }


def _wanted_outputs(node: Any) -> list[_Output]:
    """Return the earlier outputs whose gradients this backward pass hands to the program."""
    earlier = _earlier_nodes(node)
    if _torch_private.will_execute_node(node.output.edge.node):
        asked = _nodes_asked_of_grad() if earlier else set()
        return [each.output for each in earlier if each in asked or each.output.is_observed()]
    # The pass stops short of the model, so outputs are all that it can be after.
    return [each.output for each in earlier if _torch_private.will_execute_node(each)]


class _LinkOutputs(torch.autograd.Function):
    """Returns ``merged`` unchanged, as a function of it and of the outputs that led to it."""

    @staticmethod
    def forward(ctx: Any, output: _Output, merged: Tensor, *earlier: Tensor) -> Tensor:
        ctx.output = output
        ctx.set_materialize_grads(False)
        return merged.detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        gradient = ctx.output.without_share(grad_output)
        wanted = [] if gradient is None else _wanted_outputs(ctx)
        if wanted:
            found = torch.autograd.grad(
                outputs=[ctx.output.edge],
                inputs=[edge for output in wanted for edge in output.piece_edges],
                grad_outputs=[gradient],
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
            count = len(ctx.output.piece_edges)
            for index, output in enumerate(wanted):
                output.receive(found[index * count : (index + 1) * count])
        return None, gradient, *(linked.output.send() for linked in _linked_nodes(ctx))


def _dependencies(outputs: Sequence[Tensor]) -> list[set[int]]:
    """Return, for each tensor, the indices of those that it was computed from."""
    indices: dict[tuple[Node | None, int], set[int]] = {}
    for index, output in enumerate(outputs):
        indices.setdefault((output.grad_fn, output.output_nr), set()).add(index)
    below: dict[Any, set[int]] = {None: set()}
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting[-1]
        edges = node.next_functions
        unknown = [child for child, _ in edges if child not in below]
        if unknown:
            waiting += unknown
            continue
        waiting.pop()
        below[node] = set().union(*(below[edge[0]] | indices.get(edge, set()) for edge in edges))
    return [below[output.grad_fn] for output in outputs]


def _links(outputs: Sequence[Tensor]) -> dict[int, list[int]]:
    """Return the fewest links that keep every dependency, with earlier outputs first."""
    dependencies = _dependencies(outputs)
    needed = set().union(*dependencies)
    links = {}
    for index in sorted(range(len(outputs)), key=lambda index: len(dependencies[index])):
        if dependencies[index] or index in needed:
            indirect = set().union(*(dependencies[other] for other in dependencies[index]))
            links[index] = sorted(dependencies[index] - indirect)
    return links


def _is_computed(value: object) -> bool:
    return (
        type(value) is Tensor
        and value.grad_fn is not None
        and value.layout == torch.strided
        and not value.is_nested
    )


class OutputLinks:
    """Links the outputs of one wrapper. It walks a graph once for each layout of outputs."""

    def __init__(self) -> None:
        self._links: dict[tuple[type, ...], dict[int, list[int]]] = {}

    def linked(self, merged: Any, outputs: Sequence[Any]) -> Any:
        """Return ``merged``, in which each tensor depends on those that it does in ``outputs``."""
        if isinstance(merged, Tensor) or not torch.is_grad_enabled() or _torch_private.is_traced():
            return merged
        try:
            trees, shape = _tree.flatten_alike([merged, *without_hints(outputs)], CALLER, "output")
        except ValueError:  # the merged output has another structure, as a list of samples has
            return merged
        # Each column is a merged tensor and then its pieces.
        by_id = {id(column[0]): column for column in zip(*trees, strict=True)}
        columns = [
            column
            for column in by_id.values()
            if all(map(_is_computed, column)) and column[0] is not column[1]
        ]
        if len(columns) < 2:
            return merged
        links = self._links_of([column[1] for column in columns])
        if not links or not _torch_private.supports(_torch_private.Feature.OUTPUT_GRADIENTS):
            return merged

        visible: dict[int, Tensor] = {}
        for index, earlier in links.items():
            tensor, *pieces = columns[index]
            output = _Output(tensor, pieces)
            visible[index] = _LinkOutputs.apply(output, tensor, *(visible[i] for i in earlier))
            output.visible = weakref.ref(visible[index])
        replacements = {id(columns[index][0]): tensor for index, tensor in visible.items()}
        return _tree.unflatten(shape, [replacements.get(id(leaf), leaf) for leaf in trees[0]])

    def _links_of(self, outputs: Sequence[Tensor]) -> dict[int, list[int]]:
        layout = tuple(type(output.grad_fn) for output in outputs)
        if layout not in self._links:
            if len(self._links) == _MAX_LAYOUTS:
                self._links.clear()
            self._links[layout] = _links(outputs)
        return self._links[layout]
