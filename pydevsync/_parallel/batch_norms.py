"""Finds the batch norm layers of a model, and warns of those that see only a chunk."""

from collections.abc import Sequence

from torch import nn

from pydevsync._parallel.sync_batch_norm import can_synchronize

_BATCH_NORM_CLASSES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

# The texts of the warnings.
_ONLY_A_CHUNK = "sees only its own chunk, and keeps the first chunk's statistics."
NOT_CONVERTED = (
    f"batch norm in training {_ONLY_A_CHUNK} For those of the whole batch, convert the model with "
    "nn.SyncBatchNorm.convert_sync_batchnorm."
)
IN_SEVERAL_PROCESSES = (
    "SyncBatchNorm meets either the replicas or the other processes, and cannot meet both. Give "
    "each process one device."
)
IN_REENTRANT_CHECKPOINT = (
    f"SyncBatchNorm inside a reentrant checkpoint {_ONLY_A_CHUNK} Pass use_reentrant=False."
)
OVERRIDDEN = (
    f"SyncBatchNorm {_ONLY_A_CHUNK} A subclass has replaced its forward, or the wrapper's "
    "replicate or parallel_apply, and must call the method that it replaces."
)
ON_ONE_DEVICE = (
    "inside a checkpoint, saved-tensor hooks or a tracer the replicas would run one after another, "
    "and SyncBatchNorm needs them at once. So the whole batch runs on the first device. Put the "
    "checkpoint or the hooks inside the model."
)


class BatchNorms:
    """The batch norm layers among some modules that take the statistics of their input.

    A layer that uses its running statistics treats each row alone, so it is left out.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.layers = [
            module
            for module in modules
            if isinstance(module, _BATCH_NORM_CLASSES)
            and (module.training or not module.track_running_stats)
        ]
        self.buffer_ids = {id(buffer) for layer in self.layers for buffer in layer.buffers()}
        self._sync_layers = [layer for layer in self.layers if isinstance(layer, nn.SyncBatchNorm)]

    def synchronized(self) -> list[nn.SyncBatchNorm]:
        """Return the layers that meet across the replicas, which depends on the process groups."""
        return [layer for layer in self._sync_layers if can_synchronize(layer)]

    def warning(self) -> str | None:
        """Return the warning for a batch of several chunks, or None if all layers see them all."""
        if len(self._sync_layers) < len(self.layers):
            return NOT_CONVERTED
        if len(self.synchronized()) < len(self.layers):
            return IN_SEVERAL_PROCESSES
        return None
