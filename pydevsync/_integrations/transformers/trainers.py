"""Recognises what the trainers of transformers and TRL are doing with a model."""

import inspect
import sys
import threading
from types import FrameType

from torch import nn

from pydevsync._integrations.transformers.notices import warn_once

# TRL's trainers put a forward on the model that takes this keyword.
TRL_KEYWORD = "fused_lm_head"


def is_trls_forward(forward: object) -> bool:
    """Return whether a forward is TRL's. It claims the signature of the one that it wraps."""
    if not inspect.ismethod(forward):
        return False
    return TRL_KEYWORD in inspect.signature(forward, follow_wrapped=False).parameters


def announce_trl(model: nn.Module) -> None:
    warn_once(model, "has TRL's own fused head, which is in charge of the trainer's steps.")


def _is_in_trainer(frame: FrameType, function: str) -> bool:
    is_trainers = frame.f_globals.get("__name__") == "transformers.trainer"
    return is_trainers and frame.f_code.co_name == function


def trainer_discards_logits() -> bool:
    """Return whether Trainer has made this call, and wants nothing of it but the loss.

    Replicas and micro-batches run on threads of their own, so the main thread is asked too. A
    wrong yes costs nothing, since logits that are then read after all are still right.
    """
    main_thread = threading.main_thread()
    if _discards_logits(sys._getframe(1)):
        return True
    if threading.current_thread() is main_thread or main_thread.ident is None:
        return False
    return _discards_logits(sys._current_frames().get(main_thread.ident))


def _discards_logits(frame: FrameType | None) -> bool:
    while frame is not None and not _is_in_trainer(frame, "compute_loss"):
        frame = frame.f_back
    if frame is None:
        return False
    if not frame.f_locals.get("return_outputs", True):
        return True
    caller = frame.f_back
    if caller is None or not _is_in_trainer(caller, "prediction_step"):
        return False
    return bool(caller.f_locals.get("prediction_loss_only"))
