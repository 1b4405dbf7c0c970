"""Recognises what the trainers of transformers and TRL are doing with a model."""

import inspect
import sys
import threading
from types import FrameType

from torch import nn

from pydevsync._integrations.transformers.notices import warn_once

# TRL's trainers put a forward on the model that takes this keyword.
TRL_KEYWORD = "fused_lm_head"


def is_trl_forward(forward: object) -> bool:
    """Return whether a forward is the one that TRL puts on a model."""
    if not inspect.ismethod(forward):
        return False
    # It claims the signature of the function that it wraps, so we ask for its own.
    return TRL_KEYWORD in inspect.signature(forward, follow_wrapped=False).parameters


def warn_of_trl(model: nn.Module) -> None:
    warn_once(model, "has TRL's own fused head, which is in charge of the trainer's steps.")


def _is_in_trainer(frame: FrameType, method_name: str) -> bool:
    """Return whether a frame runs this method of transformers' Trainer."""
    is_in_module = frame.f_globals.get("__name__") == "transformers.trainer"
    return is_in_module and frame.f_code.co_name == method_name


def trainer_discards_logits() -> bool:
    """Return whether Trainer has made this call, and wants nothing of it but the loss.

    Replicas and micro-batches run on threads of their own, so the main thread is asked too. A
    wrong yes costs nothing, since logits that are then read after all are still right.
    """
    main_thread = threading.main_thread()
    if _stack_discards_logits(sys._getframe(1)):
        return True
    if threading.current_thread() is main_thread or main_thread.ident is None:
        return False
    return _stack_discards_logits(sys._current_frames().get(main_thread.ident))


def _stack_discards_logits(frame: FrameType | None) -> bool:
    """Return whether the stack that ends in this frame has a step that keeps only the loss."""
    while frame is not None and not _is_in_trainer(frame, "compute_loss"):
        frame = frame.f_back
    if frame is None:
        return False
    if not frame.f_locals.get("return_outputs", True):
        return True
    # An evaluation always asks for the outputs, even if it is about to drop them.
    outer_frame = frame.f_back
    if outer_frame is None or not _is_in_trainer(outer_frame, "prediction_step"):
        return False
    return bool(outer_frame.f_locals.get("prediction_loss_only"))
