"""Lets one merged output be differentiated by another, as on one device.

Say that a generator returns a latent code and the picture that it has made from it. In each replica
the picture depends on the code, but the merged picture does not depend on the merged code, which is
a copy. So each of them passes through a *link node*, and the nodes are linked::

    replicas' codes ----> merged code ----> [node] ----> code
           |                                               |
           v                                               v
    replicas' pictures -> merged picture -------------> [node] ----> picture

An ordinary backward pass sends nothing along a link. If the code's gradient is asked for, the
picture's node finds it in the replicas' graphs and sends it to the code. The code's node takes that
*share* off again before it passes the rest down, since the weights get it through the picture.

The replicas' tensors that were merged into one output are its *pieces*.
"""

import dataclasses
import sys
import traceback
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from pydevsync import _torch_private, _tree
from pydevsync._batches.hints import without_hints
from pydevsync._collectives import functions
from pydevsync._parallel.calls import CALLER

_MAX_CACHED_LAYOUTS = 64

# For the index of each output that needs a link node, those of the outputs that it is linked to.
_Links = dict[int, list[int]]


@dataclasses.dataclass
class _Share:
    """The part of an output's gradient that comes from other outputs, in one backward pass."""

    pass_id: int
    unsent: Tensor | None = None
    sent: Tensor | None = None


def _add(total: Tensor | None, gradient: Tensor) -> Tensor:
    return gradient if total is None else total + gradient


def _cat_dim(merged: Tensor, pieces: Sequence[Tensor]) -> int | None:
    """Return the dimension along which the pieces were concatenated, if they were."""
    if any(piece.dim() != merged.dim() for piece in pieces):
        return None
    for dim, size in enumerate(merged.shape):
        if size > 0 and sum(piece.shape[dim] for piece in pieces) == size:
            return dim
    return None


class _Output:
    """What a link node knows of its output. It holds no tensor, so it keeps no memory."""

    def __init__(self, merged: Tensor, pieces: Sequence[Tensor]) -> None:
        self.edge = get_gradient_edge(merged)
        self.device = merged.device
        self.dtype = merged.dtype
        self.cat_dim = _cat_dim(merged, pieces)
        self.piece_shapes = [piece.shape for piece in pieces]
        self.piece_edges = [get_gradient_edge(piece) for piece in pieces]
        self.returned_ref: weakref.ref[Tensor] | None = None  # the tensor that the program gets
        self._share_ref: weakref.ref[_Share] | None = None

    def is_observed(self) -> bool:
        """Return whether the program sees the gradient, through ``retain_grad`` or a hook."""
        tensor = None if self.returned_ref is None else self.returned_ref()
        if tensor is None:
            return False
        return tensor.retains_grad or _torch_private.has_gradient_hooks(tensor)

    def _current_share(self) -> _Share | None:
        share = None if self._share_ref is None else self._share_ref()
        if share is None or share.pass_id != _torch_private.backward_pass_id():
            return None
        return share

    def add_to_share(self, piece_gradients: Sequence[Tensor | None]) -> None:
        """Merge the gradients of the pieces, and hold them until a link sends them."""
        if self.cat_dim is None or all(gradient is None for gradient in piece_gradients):
            return
        filled = []
        for gradient, shape in zip(piece_gradients, self.piece_shapes, strict=True):
            if gradient is None:
                gradient = torch.zeros(shape, dtype=self.dtype, device=self.device)
            filled.append(gradient)
        share = self._current_share()
        if share is None:
            share = _Share(_torch_private.backward_pass_id())
            # A strong reference would close a cycle through the graph of a gradient.
            _torch_private.keep_until_backward_ends(share)
            self._share_ref = weakref.ref(share)
        share.unsent = _add(share.unsent, functions.gather(filled, self.device, dim=self.cat_dim))

    def send_share(self) -> Tensor | None:
        """Return the part of the share that no link has sent yet, and count it as sent."""
        share = self._current_share()
        if share is None or share.unsent is None:
            return None
        gradient = share.unsent
        share.sent = _add(share.sent, gradient)
        share.unsent = None
        return gradient

    def without_share(self, gradient: Tensor | None) -> Tensor | None:
        """Return the output's gradient without the part that has come along links."""
        share = self._current_share()
        if gradient is None or share is None or share.sent is None:
            return gradient
        return None if gradient is share.sent else gradient - share.sent


class _LinkNode(Protocol):
    """The ``ctx`` of ``_LinkOutputs``, which is also its node in the graph."""

    output: _Output

    @property
    def next_functions(self) -> Sequence[tuple[Any, int]]: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def _linked_nodes(node: _LinkNode) -> list[Any]:
    """Return the link nodes of the outputs that this one is linked to directly."""
    _edge_to_merged, *links = node.next_functions
    return [linked for linked, _ in links]


def _earlier_nodes(node: _LinkNode) -> list[Any]:
    """Return the link nodes of all the outputs that this one was computed from."""
    visited = {}  # a set that keeps its order
    pending = _linked_nodes(node)
    while pending:
        earlier = pending.pop()
        if earlier not in visited:
            visited[earlier] = True
            pending += _linked_nodes(earlier)
    return list(visited)


def _nodes_asked_of_grad() -> set[Node | None]:
    """Return the nodes of the ``inputs`` of every ``torch.autograd.grad`` that is in progress.

    The engine does not say whether it takes the gradient of a node that it also runs. The caller
    does, but it waits on another thread while the engine works on an accelerator.
    """
    nodes: set[Node | None] = set()
    for innermost_frame in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost_frame):
            if frame.f_globals is vars(torch.autograd) and frame.f_code.co_name == "grad":
                # These are the tensors among ``inputs``, which itself may be a spent iterator.
                tensors = frame.f_locals.get("t_inputs", ())
                nodes.update(tensor.grad_fn for tensor in tensors)
    return nodes


def _outputs_needing_grad(node: _LinkNode) -> list[_Output]:
    """Return the earlier outputs whose gradients this backward pass hands to the program."""
    earlier_nodes = _earlier_nodes(node)
    if not _torch_private.will_execute_node(node.output.edge.node):
        # The pass stops short of the model, so outputs are all that it can be after.
        return [
            earlier.output for earlier in earlier_nodes if _torch_private.will_execute_node(earlier)
        ]
    if not earlier_nodes:
        return []
    asked_nodes = _nodes_asked_of_grad()
    return [
        earlier.output
        for earlier in earlier_nodes
        if earlier in asked_nodes or earlier.output.is_observed()
    ]


def _compute_shares(output: _Output, gradient: Tensor, earlier_outputs: list[_Output]) -> None:
    """Lead an output's gradient through the replicas' graphs, to the shares of earlier outputs."""
    piece_gradients = torch.autograd.grad(
        outputs=[output.edge],
        inputs=[edge for earlier in earlier_outputs for edge in earlier.piece_edges],
        grad_outputs=[gradient],
        retain_graph=True,
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )
    piece_count = len(output.piece_edges)
    for index, earlier in enumerate(earlier_outputs):
        earlier.add_to_share(piece_gradients[index * piece_count : (index + 1) * piece_count])


class _LinkOutputs(torch.autograd.Function):
    """Returns ``merged`` unchanged, as a function of it and of the outputs that led to it."""

    @staticmethod
    def forward(ctx: _LinkNode, output: _Output, merged: Tensor, *earlier: Tensor) -> Tensor:
        ctx.output = output
        ctx.set_materialize_grads(False)
        return merged.detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: _LinkNode, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_merged = ctx.output.without_share(grad_output)
        if grad_merged is not None:
            earlier_outputs = _outputs_needing_grad(ctx)
            if earlier_outputs:
                _compute_shares(ctx.output, grad_merged, earlier_outputs)
        grad_earlier = [linked.output.send_share() for linked in _linked_nodes(ctx)]
        return None, grad_merged, *grad_earlier


def _find_dependencies(outputs: Sequence[Tensor]) -> list[set[int]]:
    """Return, for each tensor, the indices of those that it was computed from."""
    indices_by_edge: dict[tuple[Node | None, int], set[int]] = {}
    for index, output in enumerate(outputs):
        indices_by_edge.setdefault((output.grad_fn, output.output_nr), set()).add(index)
    # A node is done once all its inputs are. The graph may be deeper than recursion allows.
    dependencies_by_node: dict[Node | None, set[int]] = {None: set()}
    stack = [output.grad_fn for output in outputs if output.grad_fn is not None]
    while stack:
        node = stack[-1]
        edges = node.next_functions
        unvisited = [
            child for child, _ in edges if child is not None and child not in dependencies_by_node
        ]
        if unvisited:
            stack += unvisited
            continue
        stack.pop()
        dependencies: set[int] = set()
        for child, output_nr in edges:
            dependencies.update(dependencies_by_node[child])
            dependencies.update(indices_by_edge.get((child, output_nr), ()))
        dependencies_by_node[node] = dependencies
    return [dependencies_by_node[output.grad_fn] for output in outputs]


def _find_links(outputs: Sequence[Tensor]) -> _Links:
    """Return the fewest links that keep every dependency, with earlier outputs first."""
    dependencies = _find_dependencies(outputs)
    depended_on = set().union(*dependencies)
    links = {}
    # An output has more dependencies than any that it depends on.
    for index in sorted(range(len(outputs)), key=lambda index: len(dependencies[index])):
        if dependencies[index] or index in depended_on:
            indirect = set().union(*(dependencies[other] for other in dependencies[index]))
            links[index] = sorted(dependencies[index] - indirect)
    return links


def _is_computed(value: object) -> bool:
    """Return whether a value is a dense tensor with a graph behind it."""
    return (
        type(value) is Tensor
        and value.grad_fn is not None
        and value.layout == torch.strided
        and not value.is_nested
    )


class _MergedTensor(NamedTuple):
    tensor: Tensor
    pieces: list[Tensor]


def _linkable_tensors(
    merged_leaves: Sequence[Any], leaves_by_replica: Sequence[Sequence[Any]]
) -> list[_MergedTensor]:
    """Return, once each, the tensors that the merge has made and that have a graph."""
    by_id = {
        id(leaf): _MergedTensor(leaf, pieces)
        for leaf, *pieces in zip(merged_leaves, *leaves_by_replica, strict=True)
    }
    return [
        merged
        for merged in by_id.values()
        if _is_computed(merged.tensor)
        and all(map(_is_computed, merged.pieces))
        and merged.tensor is not merged.pieces[0]
    ]


class OutputLinks:
    """Links the outputs of one wrapper.

    It walks a graph once for each *layout*, which is the types of the nodes behind the outputs.
    """

    def __init__(self) -> None:
        self._links_by_layout: dict[tuple[type, ...], _Links] = {}

    def link(self, merged: object, outputs: Sequence[object]) -> Any:
        """Return ``merged``, in which each tensor depends on those that it does in ``outputs``."""
        if isinstance(merged, Tensor) or not torch.is_grad_enabled() or _torch_private.is_traced():
            return merged
        try:
            leaves, spec = _tree.flatten_alike([merged, *without_hints(outputs)], CALLER, "output")
        except ValueError:  # the merged output has another structure, as a list of samples has
            return merged
        merged_leaves, *leaves_by_replica = leaves
        candidates = _linkable_tensors(merged_leaves, leaves_by_replica)
        if len(candidates) < 2:
            return merged
        links = self._links_of([candidate.pieces[0] for candidate in candidates])
        if not links or not _torch_private.supports(_torch_private.Feature.OUTPUT_GRADIENTS):
            return merged

        returned: dict[int, Tensor] = {}
        for index, earlier_indices in links.items():
            tensor, pieces = candidates[index]
            output = _Output(tensor, pieces)
            earlier = [returned[earlier_index] for earlier_index in earlier_indices]
            returned[index] = _LinkOutputs.apply(output, tensor, *earlier)
            output.returned_ref = weakref.ref(returned[index])
        replacements = {id(candidates[index].tensor): tensor for index, tensor in returned.items()}
        return _tree.unflatten(spec, [replacements.get(id(leaf), leaf) for leaf in merged_leaves])

    def _links_of(self, outputs: Sequence[Tensor]) -> _Links:
        layout = tuple(type(output.grad_fn) for output in outputs)
        if layout not in self._links_by_layout:
            if len(self._links_by_layout) == _MAX_CACHED_LAYOUTS:
                self._links_by_layout.clear()
            self._links_by_layout[layout] = _find_links(outputs)
        return self._links_by_layout[layout]
