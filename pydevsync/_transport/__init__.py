"""Moves bytes between the devices of one process, by the fastest route that is safe.

Start with ``broadcast_all`` in copies.py and ``reduce_all`` in reductions.py, which take lists of
tensors and choose among these routes:

- links.py: one copy after another on the current streams, directly or through the host.
- shipments.py and schedules/: large transfers that keep several links busy, on side streams.
- nccl.py: NCCL, for the large transfers that it suits.

health.py finds the pairs of accelerators that cannot copy directly, and streams.py has helpers for
torch's streams. Only events order the work of two devices. No kernel waits for another, since in
one process that can hang.
"""
