"""Schedules: transfers between several accelerators that keep every link busy.

A schedule is a list of copies and reductions. It is made from sizes and the numbers of devices
alone, so it can be cached. Read the files in this order:

1. steps.py: what a schedule is made of.
2. copying.py and reducing.py: make the steps of a copy and of a reduction.
3. ordering.py: puts the steps on streams, with events between them.
4. running.py: queues all that for real tensors.
"""
