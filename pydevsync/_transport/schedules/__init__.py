"""Transfers that keep every link busy: their steps, the events between those, and their running."""
