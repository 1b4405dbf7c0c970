"""Splits the arguments of a call into chunks, and merges the chunks' outputs.

DataParallel gives each chunk to a replica, and the pipeline makes each a micro-batch. Both must
return what the call gives in one piece, but shapes alone cannot always tell a batch from a shared
table. So rules propose an answer from the shapes, and a trial tests it on the model.

Terms:
    path: The name of a value inside a call, such as ``kwargs['mask']`` or ``output[0].logits``.
    hint: ``Split`` or ``Replicated`` around a value, by which the program states the answer.
    row: One index along the dimension that is split.
    sample: The rows that must stay in one chunk, such as a query and its three passages.
    split spec: One way to split a call. It gives each array and sequence a dimension, or None.
    layout: What two calls must share for one trial to serve both. Most sizes may differ.
    trial: Runs of the model on one device, which compare the merged outputs of a spec's chunks
        with the output of the same rows in one piece. The spec *agrees* if they match.

The manual and the messages say "cut" for split, "join" for concatenate and "check" for trial.

Read in this order:
    1. ``split_rules`` makes a spec from shapes, and ``splitting`` applies it.
    2. ``merge_rules`` decides from shapes how to merge an output, and ``merging`` does it.
    3. ``trial`` runs the specs of ``alternatives`` in a ``sandbox``, and judges each by a
       ``comparison``. ``trial_cache`` keeps the result for later calls.
"""
