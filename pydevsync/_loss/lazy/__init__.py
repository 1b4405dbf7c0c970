"""Logits that are built only when they are read, so that a loss can take their head instead.

``values`` puts the work off, and ``tensor`` makes that a tensor. ``formula`` follows what is done
to a head's output for as long as a fused loss could do the same. ``logits`` joins the two, and
``traced`` does so for torch.compile and for dispatch modes.
"""
