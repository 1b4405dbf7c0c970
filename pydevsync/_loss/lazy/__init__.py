"""Lazy logits, which are built only when they are read, so that a loss can take their head instead.

A *head* is the linear layer that gives a model's logits, and to *build* a lazy tensor is to compute
its values. Read the modules in this order:

- ``values`` defers operations, and checks that their inputs have not changed when they run.
- ``tensor`` wraps such a value in a tensor subclass.
- ``formula`` follows what is done to a head's output, while a fused loss could do the same.
- ``losses`` takes torch's own losses of a formula.
- ``logits`` is the lazy tensor that also has a formula.
- ``traced`` stands in for that under torch.compile and dispatch modes.
"""
