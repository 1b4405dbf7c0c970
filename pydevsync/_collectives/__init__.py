"""The collectives between the devices of one process.

Start with ``plan.py``, which describes every collective as a ``Plan``. A call passes through:

    functions.py     the public functions, each of which makes a plan
    operands.py      flattens the trees into lists of tensors, and checks them
    exchange.py      runs the plan as one autograd node
    execution.py     allocates the outputs, and hands the copies and reductions to ``_transport``

``writing.py`` serves ``out=`` and ``all_reduce_``, and ``non_tensors.py`` the Python objects of a
TensorDict. ``pydevsync.distributed`` uses the same plans between ranks.
"""
