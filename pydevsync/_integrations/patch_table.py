"""The table of all that ``install`` and ``auto_align`` change in other libraries."""

from pydevsync._align import patches as align_patches
from pydevsync._integrations import auto_pipeline, ddp, missing, nccl_rules, parallel_names, threads
from pydevsync._integrations.transformers import every_model, gathering
from pydevsync._patches import Patch
from pydevsync._pipeline import checkpoints

# The keys say when the patches are in place.
TABLE: dict[str, tuple[Patch, ...]] = {
    "With `align`, `fast_loss` or `missing_devices`, or in `auto_align`": align_patches.PATCHES,
    "With `align`, `fast_loss` or `missing_devices`": threads.PATCHES,
    "With `data_parallel`": parallel_names.PATCHES,
    "With `ddp`": ddp.PATCHES,
    "With `ddp`, once gloo stands in for NCCL": tuple(nccl_rules.patches("cpu")),
    "With `missing_devices`": missing.PATCHES,
    "With `pipeline`": auto_pipeline.PATCHES,
    "While the micro-batches of a pipeline run": checkpoints.PATCHES,
    "With `fuse_head`": every_model.PATCHES,
    "Permanently, once a fused head has returned logits in a replica": gathering.PATCHES,
}
PATCHES = tuple(patch for patches in TABLE.values() for patch in patches)
