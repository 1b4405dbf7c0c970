"""The losses: one pipeline, of which the public functions are thin callers."""

from pydevsync._loss import stored_ops  # noqa: F401
