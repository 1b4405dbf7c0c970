"""install and uninstall. test_patches.py checks that each of their patches is undone."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pydevsync
from pydevsync._parallel import batching
from support.commands import run_python


def hooks_and_mode():
    """Return what install may change beside its patches: import hooks, and the function mode."""
    return list(sys.meta_path), torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.virtual
def test_install_and_uninstall(devices):
    def mixed_sum():
        return (torch.ones(2, device=devices[0]) + torch.ones(2, device=devices[1])).tolist()

    before = hooks_and_mode()
    try:
        with torch.device("cpu"):
            pydevsync.install()
        pydevsync.install()
        assert issubclass(torch.nn.DataParallel, pydevsync.DataParallel)
        assert torch.nn.parallel.replicate is pydevsync.replicate
        pool = ThreadPoolExecutor(1)
        assert mixed_sum() == pool.submit(mixed_sum).result() == [2, 2]
    finally:
        pydevsync.uninstall()
    pydevsync.uninstall()
    assert hooks_and_mode() == before
    for attempt in (mixed_sum, pool.submit(mixed_sum).result):
        with pytest.raises(RuntimeError, match="Expected all tensors"):
            attempt()


@pytest.mark.slow
def test_importing_patches_nothing_and_touches_no_device():
    code = """
        import sys, threading, torch
        owners = [torch.nn, torch.nn.parallel, torch.autograd, torch.Tensor, threading.Thread]
        before, loaded = [dict(vars(owner)) for owner in owners], set(sys.modules)
        import pydevsync
        assert before == [dict(vars(owner)) for owner in owners] and not torch.cuda.is_initialized()
        added = set(sys.modules) - loaded
        assert not added & {"pydevsync._cuda", "pydevsync._cpu", "torch._dynamo"}
    """
    done = run_python(code)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_nccl_without_a_gpu_gets_gloo_and_valid_calls_are_untouched(tmp_path):
    code = """
        import sys, warnings, torch, torch.distributed as dist, pydevsync
        from torch.nn.parallel import DistributedDataParallel
        pydevsync.install()
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            dist.init_process_group("nccl", f"file://{sys.argv[1]}", rank=0, world_size=1)
            dist.new_group(backend="nccl")
            DistributedDataParallel(torch.nn.Linear(2, 2))
        print(dist.get_backend(), [str(w.message) for w in seen])
    """
    done = run_python(code, tmp_path / "store", CUDA_VISIBLE_DEVICES="")
    assert "gloo [" in done.stdout and done.stdout.count("pydevsync:") == 1, done.stderr


def test_checks_are_off_until_uninstall():
    try:
        pydevsync.install(check=False)
        assert not batching.checks_allowed
        pydevsync.install()
        assert batching.checks_allowed
        pydevsync.install(check=False)
    finally:
        pydevsync.uninstall()
    assert batching.checks_allowed


@pytest.mark.virtual
def test_the_refusal_names_the_options_that_raise_the_limit(devices):
    student = torch.full((4,), 3.0, device=devices[0])
    teacher = torch.ones(4, device=devices[1])
    try:
        pydevsync.install(max_bytes=15)
        with pytest.raises(pydevsync.DeviceMismatch, match=r"install\(max_bytes=\).*--max-bytes"):
            student.sub_(teacher)
        with pytest.raises(ValueError, match="install: max_bytes is -1"):
            pydevsync.install(max_bytes=-1)
        pydevsync.install(max_bytes=16)
        student.sub_(teacher)
    finally:
        pydevsync.uninstall()
    assert student.tolist() == [2, 2, 2, 2]
