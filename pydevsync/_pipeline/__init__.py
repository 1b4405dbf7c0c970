"""Splits the calls of a model on several devices into micro-batches that follow each other.

Each micro-batch runs the model's own ``forward`` on a thread, under a function mode that takes over
its copies between devices. The devices overlap because the host only queues their work. Calls are
split and outputs merged by ``_batches``, whose terms apply here too.

Terms:
    uncut: In one piece, as without a pipeline. The warnings use this word.
    turn: The right to run. One micro-batch has it at a time, so the order of all work is fixed.
    one-way copy: A copy for which the receiver waits for the sender, but not the reverse.
    check: The trial of ``_batches``, and then a *dry run* of the real schedule in the same sandbox.
        It decides whether the calls of one layout run in micro-batches or uncut.
    reduction rule: A way to merge an output such as a loss: a sum, or a mean with some weights.

Read in this order:
    1. ``enabling`` puts a wrapper before ``forward``, and ``pipeline`` has the order of one call.
    2. ``running``, ``schedule`` and ``micro_batch`` run the forward pass. ``copy_mode``, ``copier``
       and ``copies`` make its copies.
    3. ``backward_order`` and ``checkpoints`` see to the backward pass.
    4. ``check`` and ``dry_run`` decide whether to split. ``scalars`` and ``means`` find the
       reduction rules.
"""
