"""Synchronizes the gradients of a DDP wrapper that is freed between forward and backward.

In ``DDP(model)(x).sum().backward()`` nothing refers to the wrapper once it has returned. torch then
removes its hooks, and each rank silently keeps its own gradients. So the graph of the outputs holds
what the backward pass needs, until that pass has ended or the outputs are freed.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from pydevsync import _torch_private
from pydevsync._align.missing import log
from pydevsync._align.moves import find_call_site
from pydevsync._patches import Handler, Patch, wrapped
from pydevsync._torch_private import Feature

_MESSAGE = "a DDP wrapper was freed before backward; still averaging its gradients"


class _Hold:
    """Holds what a DDP wrapper's backward pass needs.

    It is a pre-hook on the autograd node of one output, and that node is all that keeps it alive.
    """

    def __init__(self, wrapper: DistributedDataParallel, node: Node) -> None:
        self.wrapper = weakref.ref(wrapper)
        self.forward_site = find_call_site()
        self.parameters = _torch_private.ddp_parameters(wrapper)
        self.ddp_state = _torch_private.needed_by_ddp_backward(wrapper, node)

    def __call__(self, grad_outputs: object) -> None:
        if self.ddp_state is None:
            return
        if self.wrapper() is None:
            log.announce(_MESSAGE, site=self.forward_site)
        _torch_private.keep_until_backward_ends(self.ddp_state)
        # The pass that fills .grad may be a later one, as with a gradient penalty.
        if not _torch_private.backward_retains_graph():
            self.release()

    def release(self) -> None:
        self.ddp_state = None
        self.parameters = []


_holds: weakref.WeakSet[_Hold] = weakref.WeakSet()


def _output_nodes(output: object) -> set[Node]:
    """Return the autograd nodes through which a backward pass may enter a model's output."""
    tensors = _torch_private.ddp_output_tensors(output)
    if not tensors:  # The output may be an object such as a distribution.
        tensors = _torch_private.ddp_output_tensors(getattr(output, "__dict__", None))
    # A write to a view drops the view's node from the graph, but not that of its base.
    bases = [_torch_private.base_of(tensor) for tensor in tensors]
    return {tensor.grad_fn for tensor in tensors + bases if tensor.grad_fn is not None}


def _attach_holds(wrapper: DistributedDataParallel, output: object) -> None:
    for node in _output_nodes(output):
        hold = _Hold(wrapper, node)
        node.register_prehook(hold)
        _holds.add(hold)


def release_earlier_wrappers(parameters: Sequence[Tensor]) -> None:
    """Let go of the wrappers of these parameters, which would fight a new one over ``.grad``."""
    parameter_ids = set(map(id, parameters))
    for hold in list(_holds):
        if not parameter_ids.isdisjoint(map(id, hold.parameters)):
            hold.release()


def _post_forward(
    post_forward: Callable[..., object], wrapper: DistributedDataParallel, output: object
) -> object:
    output = post_forward(wrapper, output)
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        _attach_holds(wrapper, output)
    return output


@contextlib.contextmanager
def _wrapped_without_own_graph(owner: type, name: str, handler: Handler) -> Iterator[None]:
    """Do as ``wrapped``, and keep torch.compile from starting a graph with the wrapper."""
    with wrapped(owner, name, handler):
        _torch_private.never_compile_alone(getattr(owner, name))
        yield


PATCH = Patch(
    owner="torch.nn.parallel:DistributedDataParallel",
    name="_post_forward",
    reason="The outputs keep alive what the backward pass needs to average the gradients.",
    feature=Feature.DDP_LIFETIME.value,
    value=_post_forward,
    method=_wrapped_without_own_graph,
    only_if=lambda: dist.is_available() and _torch_private.supports(Feature.DDP_LIFETIME),
)
