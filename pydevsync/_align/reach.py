"""Carries alignment to where a function mode does not reach.

That is the backward pass, custom autograd functions, checkpoints, and the checks of devices that
optimizers and transformers' Trainer make outside any operation. These patches are in place only
while some thread aligns, and do nothing on the other threads.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pydevsync import _torch_private
from pydevsync._align.calls import tensors_in
from pydevsync._align.mode import aligning, current_policy, suspended
from pydevsync._align.repair import send_home
from pydevsync._import_hook import AfterImport
from pydevsync._patches import replaced, wrapped

_lock = threading.Lock()
_users = 0
_patches = contextlib.ExitStack()


def _under_present_policy(function: Callable[..., Any]) -> Callable[..., Any]:
    policy = current_policy()
    return function if policy is None else aligning(policy)(function)


def _align_backward(node: Any, cls: type) -> None:
    """The node's backward runs aligned, and returns each gradient to its input's device."""
    policy = current_policy()
    if policy is None or cls.__module__.startswith(("pydevsync.", "torch._functorch")):
        return
    name = f"{cls.__name__}.backward"

    def backward(run: Callable[[], Any], devices: list[torch.device | None]) -> Any:
        with aligning(policy):
            results = run()
        results = results if isinstance(results, tuple) else (results,)
        places = devices + [None] * len(results)
        return tuple(send_home(policy, name, *pair) for pair in zip(results, places, strict=False))

    _torch_private.wrap_backward(node, backward)


def _group_by_first(group: Callable[..., Any], lists: Any, with_indices: bool = False) -> Any:
    """An optimizer's state may have been left behind on another device."""
    policy = current_policy()
    if policy is None or not policy.align:
        return group(lists, with_indices)
    groups: dict[Any, tuple[list[list[Any]], list[int]]] = {}
    for index, first in enumerate(lists[0]):
        rows, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        for row, tensors in zip(rows, lists, strict=True):
            row += tensors[index : index + 1]
        indices += [index] * with_indices
    return groups


def _keep_fast_path(forward: Callable[..., Any], encoder: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a TransformerEncoder. Any mode turns off its fast path, which differs at padding."""
    has_fast_path = all(
        isinstance(layer, torch.nn.TransformerEncoderLayer) for layer in encoder.layers
    )
    if encoder.training or not has_fast_path or torch.compiler.is_compiling():
        return forward(encoder, *args, **kwargs)
    operands = tensors_in([*args, *kwargs.values(), *encoder.parameters()])
    agree = len({tensor.device for tensor in operands}) == 1
    with suspended() if agree else contextlib.nullcontext():
        return forward(encoder, *args, **kwargs)


def _patch_trainer(module: Any) -> None:
    """Trainer refuses a loss that is not on its own device."""
    train = module.Trainer.train

    @functools.wraps(train)
    def aligned_train(self: Any, *args: Any, **kwargs: Any) -> Any:
        policy, step = current_policy(), self.training_step
        if policy is None:
            return train(self, *args, **kwargs)
        home = torch.empty(0, device=self.args.device).device

        def training_step(*args: Any, **kwargs: Any) -> Any:
            return send_home(policy, "Trainer.training_step", step(*args, **kwargs), home)

        with replaced(self, "training_step", training_step):
            return train(self, *args, **kwargs)

    _patches.enter_context(replaced(module.Trainer, "train", aligned_train))


@contextlib.contextmanager
def patched() -> Iterator[None]:
    global _users
    with _lock:
        if not _users:
            hooks = _torch_private.autograd_hooks(
                _under_present_policy, _align_backward, _group_by_first
            )
            for owner, name, value in hooks:
                _patches.enter_context(replaced(owner, name, value))
            _patches.enter_context(wrapped(torch.nn.TransformerEncoder, "forward", _keep_fast_path))
            _patches.callback(AfterImport("transformers.trainer", _patch_trainer).cancel)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _patches.close()
