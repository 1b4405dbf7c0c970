"""``DataParallel``, ``replicate`` and ``parallel_apply``: one model on several devices at once.

A *step* is one call of a wrapper. It splits the arguments into a *chunk* for each device, runs each
chunk through a *replica* of the model, and merges the outputs. The first replica is the model
itself, on the *primary device*. The others are built once and kept, and each step brings their
tensors up to date. Start with ``data_parallel.py``, and then read ``Runtime.run_step``.

The wrapper
    data_parallel       The public class, with the four methods that a subclass may override.
    torchs_name         The subclass that ``install`` puts behind ``torch.nn.DataParallel``.
    runtime             The order of a step, and the state that lasts between steps.
    attributes          Whether a write to the wrapper is meant for the model.
    placement           Where the model is, and whether it can be replicated from there.
    passing_through     The call of the model when there is no accelerator.
    verification        ``DataParallel.verify``.

Splitting the arguments and merging the outputs, by the rules in ``pydevsync._batches``
    batching            The wrapper's policy, and when it runs a trial.
    calls               A call's arguments, by their paths.
    per_device          Arguments that hold one piece for each device.
    sending             The transfer of a chunk to its device.
    generation          The special cases of transformers' ``generate``.
    output_gradients    The gradient of one merged output by another.
    hints               The path under which old pickles name ``Split`` and ``Replicated``.

Building the replicas
    replicas            The replicas of a model, and the public ``replicate``.
    object_graph        Which of the model's objects each replica needs a copy of.
    contents            What an arbitrary Python object holds.
    copying             The copy of those objects for one replica.
    snapshot            Whether any of them has changed since.
    cache               The replicas between steps, and when they are freed.
    move_watch          Whether the model has left its device.

Giving them their tensors
    weights             Which way each tensor takes to the replicas.
    resident            The copies that stay on the devices while a weight is unchanged.
    fingerprints        The comparison of a copy with its original.
    reuse               Whether a step may overwrite the last step's tensors.
    weight_gradients    The autograd node that sums the replicas' gradients.
    quantized           The weights of bitsandbytes.

Running them
    workers             A thread for each device, and the public ``parallel_apply``.
    sync_batch_norm     ``nn.SyncBatchNorm`` across the replicas.
    meeting             How their threads wait for each other.
    batch_statistics    The mathematics of that layer.
    recomputation       Its statistics, kept for a checkpoint.

Warning of what differs from one device
    lost_writes         State that a replica writes and the model never gets.
    counterparts        The walk over the model and a replica that finds it.
    hooks               Hooks that record what they see.
    batch_norms         Batch norm that sees only a chunk.
"""
