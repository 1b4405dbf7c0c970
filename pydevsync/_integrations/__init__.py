"""Puts pydevsync behind the names of other libraries, so that a program needs no edits.

Start at ``installation``, where ``install`` turns each part on:

- ``threads``: alignment on every thread.
- ``parallel_names``: our DataParallel under torch's name.
- ``ddp``: repairs of torch.distributed, with ``default_group``, ``ddp_lifetime``, ``nccl_rules``
  and ``sync_batch_norm``.
- ``missing``: repairs for devices that this machine lacks, with ``tensor_types``.
- ``auto_pipeline``: a pipeline for each model that has a device map.
- ``transformers``: our loss and the fused head, also for one model by ``patch_transformers``.

``patch_table`` lists all their patches, and ``patch_page`` prints that list for the docs.
"""
