"""Pins the public names and signatures. A released line may gain keywords, and never change."""

import importlib
import inspect

EXTRAS = (
    "shift=False, logit_scale=1.0, softcap=None, z_loss=0.0, normalizer=None, output_dtype=None, "
    "output_device=None"
)
TORCHS = (
    "weight=None, size_average=None, ignore_index=-100, reduce=None, reduction='mean', "
    "label_smoothing=0.0"
)
STATISTICS = (
    "fields=('log_prob',), temperature=1.0, ignore_index=-100, shift=False, logit_scale=1.0, "
    "softcap=None, output_device=None"
)
DIVERGENCE = (
    "beta=0.0, temperature=1.0, mask=None, reduction='mean', normalizer=None, logit_scale=1.0, "
    "softcap=None, teacher_logit_scale=1.0, teacher_softcap=None, output_device=None"
)
PUBLIC = {
    "pydevsync": {
        "BackendUnavailable": RuntimeError,
        "DeviceMismatch": RuntimeError,
        "DeviceWarning": UserWarning,
        "cross_entropy": f"(input, target, {TORCHS}, *, class_dim=1, inplace=False, {EXTRAS})",
        "CrossEntropyLoss": f"({TORCHS}, *, class_dim=1, inplace=False, {EXTRAS})",
        "sharded_cross_entropy": (
            "(shards, target, *, dim, weight=None, ignore_index=-100, reduction='mean', "
            f"label_smoothing=0.0, class_dim=1, inplace=False, {EXTRAS})"
        ),
        "linear_cross_entropy": (
            "(input, linear_weight, target, *, linear_bias=None, weight=None, reduction='mean', "
            f"ignore_index=None, label_smoothing=0.0, options=None, skip_ignored=None, {EXTRAS})"
        ),
        "token_statistics": f"(input, target, *, {STATISTICS})",
        "linear_token_statistics": (
            f"(input, linear_weight, target, *, linear_bias=None, skip_ignored=None, {STATISTICS})"
        ),
        "divergence": f"(input, teacher_input, *, {DIVERGENCE})",
        "linear_divergence": (
            "(input, linear_weight, teacher_input, teacher_weight, *, linear_bias=None, "
            f"teacher_bias=None, {DIVERGENCE})"
        ),
        "patch_transformers": "(model, *, fuse_head=False, skip_ignored=None)",
        "unpatch_transformers": "(model)",
        "plan_device_map": (
            "(model, example, devices=None, *, max_memory=None, optimizer_bytes=8, training=True)"
        ),
        "migrate": "(tree, device, *, dtype=None, non_blocking=False)",
        "register_tree_type": "(cls, flatten, unflatten)",
        "broadcast": "(tree, devices)",
        "scatter": "(tree, devices, *, dim=0, sizes=None)",
        "enable_pipeline": (
            "(model, *, micro_batches=None, dim=0, scalars=None, in_dims=None, out_dims=None, "
            "check=True)"
        ),
        "disable_pipeline": "(model)",
        "gather": "(trees, device=None, *, dim=0, out=None)",
        "reduce": "(trees, device=None, *, op='sum', out=None)",
        "all_reduce": "(trees, *, op='sum')",
        "all_reduce_": "(trees, *, op='sum')",
        "all_gather": "(trees, *, dim=0)",
        "reduce_scatter": "(trees, *, dim=0, op='sum')",
        "all_to_all": "(trees, *, split_dim=0, cat_dim=0)",
        "comm": "pydevsync.comm",
        "distributed": "pydevsync.distributed",
        "DataParallel": (
            "(module, device_ids=None, output_device=None, dim=0, *, scalars='stack', "
            "gather_outputs=True, in_dims=None, out_dims=None, check=True)"
        ),
        "replicate": "(network, devices, detach=False)",
        "parallel_apply": "(modules, inputs, kwargs_tup=None, devices=None)",
        "Replicated": "(value)",
        "Split": "(value, dim)",
        "auto_align": "(*, strict=False, max_bytes=1073741824, fast_loss=False)",
        "install": (
            "(*, align=True, data_parallel=True, ddp=True, fast_loss=False, missing_devices=True, "
            "check=True, max_bytes=1073741824, pipeline=False, micro_batches=None, "
            "fuse_head=False)"
        ),
        "uninstall": "()",
        "doctor": "(model=None)",
        "launch": "(function, nprocs=None, *, args=())",
    },
    "pydevsync.distributed": {
        "broadcast": "(tree, *, src=None, group=None)",
        "scatter": "(tree, *, dim=0, sizes=None, src=None, group=None)",
        "gather": "(tree, *, dim=0, dst=None, group=None)",
        "reduce": "(tree, *, op='sum', dst=None, group=None)",
        "all_reduce": "(tree, *, op='sum', group=None)",
        "all_reduce_": "(tree, *, op='sum', group=None)",
        "all_gather": "(tree, *, dim=0, group=None)",
        "reduce_scatter": "(tree, *, dim=0, op='sum', group=None)",
        "all_to_all": "(tree, *, split_dim=0, cat_dim=0, group=None)",
        "sharded_cross_entropy": (
            "(shard, target, *, dim, weight=None, ignore_index=-100, reduction='mean', "
            f"label_smoothing=0.0, class_dim=1, inplace=False, {EXTRAS}, group=None)"
        ),
    },
    "pydevsync.comm": {
        "broadcast": "(tensor, devices=None, *, out=None)",
        "broadcast_coalesced": "(tensors, devices, buffer_size=10485760)",
        "reduce_add": "(inputs, destination=None)",
        "reduce_add_coalesced": "(inputs, destination=None, buffer_size=10485760)",
        "scatter": "(tensor, devices=None, chunk_sizes=None, dim=0, streams=None, *, out=None)",
        "gather": "(tensors, dim=0, destination=None, *, out=None)",
    },
    "pydevsync.testing": {
        "enable_virtual_devices": "(count)",
        "traffic": "()",
        "check_streams": "(*, drop_wait=-1)",
        "faulty_pair": "(source, target, fault)",
        "timeline": (
            "(*, flops=100000000000000.0, peer_bandwidth=25000000000.0, "
            "host_bandwidth=25000000000.0, trace=None)"
        ),
    },
}


def outline(value):
    if inspect.ismodule(value):
        return value.__name__
    if inspect.isclass(value) and issubclass(value, Exception):
        return value.__base__
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_the_public_names_and_signatures():
    for name, expected in PUBLIC.items():
        module = importlib.import_module(name)
        assert {key: outline(getattr(module, key)) for key in module.__all__} == expected
