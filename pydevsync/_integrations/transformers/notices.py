"""Says each thing about a model only once."""

import warnings
import weakref

from torch import compiler, nn

from pydevsync._errors import DeviceWarning

_said: "weakref.WeakKeyDictionary[nn.Module, set[str]]" = weakref.WeakKeyDictionary()


def warn_once(model: nn.Module, statement: str) -> None:
    """Warn with a sentence that goes on from the model's name. A compiled graph cannot warn."""
    if compiler.is_compiling():
        return
    said = _said.setdefault(model, set())
    if statement not in said:
        said.add(statement)
        message = f"patch_transformers: {type(model).__name__} {statement}"
        warnings.warn(message, DeviceWarning, stacklevel=2)


def warn_of_logits(model: nn.Module, reason: str) -> None:
    """Warn that the head is not fused."""
    warn_once(model, f"builds its logits, and so saves no memory, because {reason}.")
