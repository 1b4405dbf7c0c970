"""Cutting a call into chunks and merging their outputs: rules, and the trial that settles them."""
