"""Keeps the path under which the pickles of release 0.1 name the hints."""

from pydevsync._batches.hints import Replicated, Split

__all__ = ["Replicated", "Split"]
