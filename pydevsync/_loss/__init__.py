"""The losses: cross-entropy, token statistics and divergences, with operands on any devices.

Start with ``pipeline.py``, which holds the steps that every loss takes. Each public function, as
in ``cross_entropy.py``, checks its keywords and calls the pipeline with three independent parts:

- A *source* supplies the logits: a tensor (``sources.py``), or a linear layer that computes them in
  chunks (``linear_head.py``).
- An *objective* is the mathematics of a row (``objectives/``).
- A *group* says how the shards of the logits exchange their results (``groups.py``).

``block.py`` runs the kernels inside the autograd function of ``function.py``, and ``ops.py`` makes
torch operators of them. ``lazy/`` lets a loss take over the head of an unedited model.

These words have one meaning throughout the package:

- A *row* is the logits of one token or sample: one number for each class.
- A *target* is either *labels*, one int64 for each row, or *probabilities*, shaped like the logits.
- A *shard* is a piece of the logits on one device, split along the classes or along the batch.
- A *block* is a set of shards that hold the same rows, and between them all of the classes.
- The *compute dtype* is float64 for float64 operands, and float32 for all others.
- The *reference* is a loss in ordinary torch operations, which autograd and tracers can follow.
"""

from pydevsync._loss import stored_ops  # noqa: F401
