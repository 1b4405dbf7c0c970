"""Runs operations whose operands are on different devices."""
