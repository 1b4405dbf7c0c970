"""Runs operations that name a device which is not here, or that take a tensor for the host's."""
