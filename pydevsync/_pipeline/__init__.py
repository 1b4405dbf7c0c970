"""Cuts the calls of a split model into micro-batches that follow each other through its devices."""
