"""Works with the hook that accelerate puts on a model with a device map.

That hook sends the model's outputs back to the device of its inputs. If it did so for each
micro-batch, that device would hold the logits twice, in pieces and concatenated. So it is paused
while the micro-batches run, and their outputs are concatenated where it would have sent them.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import nn

from pydevsync._patches import replaced


class OutputHook(Protocol):
    """What the pipeline uses of accelerate's ``AlignDevicesHook``."""

    skip_keys: str | Sequence[str] | None
    input_device: torch.device | None

    def pre_forward(self, module: nn.Module, /, *args: object, **kwargs: object) -> object: ...

    def post_forward(self, module: nn.Module, output: object) -> object: ...


def output_hook_of(module: nn.Module) -> OutputHook | None:
    """Return a module's hook from accelerate, if it sends the outputs to the inputs' device."""
    hook = vars(module).get("_hf_hook")
    return hook if getattr(hook, "io_same_device", False) else None


@contextlib.contextmanager
def output_hook_paused(module: nn.Module) -> Iterator[OutputHook | None]:
    """Keep a module's hook from moving outputs in the block. Yield it, or None if there is none."""
    hook = output_hook_of(module)
    if hook is None:
        yield None
        return
    with replaced(hook, "io_same_device", False):
        yield hook


def destination_of(hook: OutputHook, path: str) -> torch.device | None:
    """Return where the hook will send the output at a path, or None if that is not certain.

    It is certain for the output itself and its direct items, unless the hook skips their keys.
    """
    is_nested = path.count("[") > 1 or "." in path
    if is_nested:
        return None
    if hook.skip_keys:
        skip_keys = [hook.skip_keys] if isinstance(hook.skip_keys, str) else hook.skip_keys
        if any(path == f"output[{key!r}]" for key in skip_keys):
            return None
    return hook.input_device
