"""A loss, collectives and tensor migration that are correct and fast on any mix of devices."""

from pydevsync._errors import BackendUnavailable, DeviceMismatch
from pydevsync._loss.cross_entropy import CrossEntropyLoss, cross_entropy

__all__ = ["BackendUnavailable", "CrossEntropyLoss", "DeviceMismatch", "cross_entropy"]
