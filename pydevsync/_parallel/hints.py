"""Stored files name the hints by this module."""

from pydevsync._batches.hints import Replicated, Split

__all__ = ["Replicated", "Split"]
