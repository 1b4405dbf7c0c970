"""The collectives of one process."""
