"""Plans a device map from one step of the model, run on tensors that have no memory.

The step is recorded once. Each allocation belongs to a part of the model, and each tensor that
enters a part is noted as a possible copy. That gives the peak of any set of parts on one device
without running the model again, so every way to cut it can be compared.

Start at ``plan.py``, which takes these steps:

1. ``parts.py`` divides the model into the parts that a map names.
2. ``step.py`` runs the model on the tensors of ``stand_ins.py``. ``simulator.py`` carries out the
   operators, ``moves.py`` follows the tensors between parts, and both write to ``record.py``.
3. ``groups.py`` joins the parts that must share a device.
4. ``segments.py`` finds the work and the memory of any run of groups.
5. ``search.py`` gives one such run to each device, and ``report.py`` describes the result.
"""
