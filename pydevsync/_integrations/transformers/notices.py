"""Warns about a patched model, and gives each warning only once for each model."""

import warnings
import weakref

from torch import compiler, nn

from pydevsync._errors import DeviceWarning

_issued_warnings: "weakref.WeakKeyDictionary[nn.Module, set[str]]" = weakref.WeakKeyDictionary()


def warn_once(model: nn.Module, statement: str) -> None:
    """Warn with a sentence that goes on from the model's name. A compiled graph cannot warn."""
    if compiler.is_compiling():
        return
    issued = _issued_warnings.setdefault(model, set())
    if statement not in issued:
        issued.add(statement)
        message = f"patch_transformers: {type(model).__name__} {statement}"
        warnings.warn(message, DeviceWarning, stacklevel=2)


def warn_of_logits(model: nn.Module, reason: str) -> None:
    """Warn that the head is not fused."""
    warn_once(model, f"builds its logits, and so saves no memory, because {reason}.")
