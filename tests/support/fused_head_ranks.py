"""The checks of the fused head under DDP and FSDP, which run on two ranks."""

import functools
import traceback
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pydevsync
from support.fused_heads import NEAR, smoothed_loss, staying_fused
from support.models import batch, tiny, with_lora


def loss_of(model, inputs, is_smoothed):
    if is_smoothed:
        return smoothed_loss(model(inputs["input_ids"], use_cache=False), inputs["labels"])
    return model(**inputs, use_cache=False).loss


def assert_trains_like_reference(model, reference, is_smoothed):
    """Train for two steps. The reference takes the batches of both ranks."""
    batches = [batch(seed=rank) for rank in range(2)]
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    for _ in range(2):
        with staying_fused():
            loss_of(model, batches[dist.get_rank()], is_smoothed).backward()
            for inputs in batches:
                (loss_of(reference, inputs, is_smoothed) / 2).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    for weight, expected in zip(model.parameters(), reference.parameters(), strict=True):
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        torch.testing.assert_close(whole, expected, **NEAR)
    with torch.no_grad():
        with staying_fused():
            logits = model.eval()(**batches[0]).logits
        torch.testing.assert_close(logits, reference(**batches[0]).logits, **NEAR)


def under_ddp(find_unused, is_smoothed):
    model = pydevsync.patch_transformers(tiny("Gemma2"), fuse_head=True)
    wrapped = DistributedDataParallel(model, find_unused_parameters=find_unused)
    assert_trains_like_reference(wrapped, tiny("Gemma2"), is_smoothed)


def under_fsdp(setup, is_smoothed):
    model, reference = tiny("Llama"), tiny("Llama")
    if setup == "adapter":
        model, reference = (
            with_lora(each, target_modules=["lm_head"]) for each in (model, reference)
        )
    if setup == "patched first":
        pydevsync.patch_transformers(model, fuse_head=True)
    mesh = init_device_mesh("cpu", (2,))
    if setup in ("head apart", "adapter"):
        fully_shard(model.lm_head, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=setup == "resharded")
    if setup != "patched first":
        pydevsync.patch_transformers(model, fuse_head=True)
    assert_trains_like_reference(model, reference, is_smoothed)


def in_our_collectives():
    model = pydevsync.patch_transformers(tiny("Llama"), fuse_head=True).eval()
    batches = [batch(seed=rank) for rank in range(2)]
    own = batches[dist.get_rank()]
    expected = torch.cat([tiny("Llama")(**inputs).logits for inputs in batches])
    labels = torch.cat([inputs["labels"] for inputs in batches])
    with staying_fused():
        logits = model(**own).logits
    gathered = pydevsync.distributed.all_gather(logits)
    torch.testing.assert_close(gathered, expected)
    loss = pydevsync.distributed.sharded_cross_entropy(
        model(**own).logits, labels, dim=0, class_dim=-1
    )
    torch.testing.assert_close(loss, pydevsync.cross_entropy(expected, labels, class_dim=-1))


CHECKS = {"our collectives": in_our_collectives}
for loss, is_smoothed in {"own loss": False, "smoothed": True}.items():
    for find_unused in (False, True):
        name = f"DDP, find_unused_parameters={find_unused}, {loss}"
        CHECKS[name] = functools.partial(under_ddp, find_unused, is_smoothed)
    for setup in ("patched first", "sharded first", "resharded", "head apart", "adapter"):
        CHECKS[f"FSDP, {setup}, {loss}"] = functools.partial(under_fsdp, setup, is_smoothed)


def run_checks():
    """Return the traceback of each check, or None if it passed."""
    warnings.filterwarnings("error", "patch_transformers")
    results = dict.fromkeys(CHECKS)
    for name, check in CHECKS.items():
        try:
            check()
        except Exception:
            results[name] = traceback.format_exc()
    return results
