"""The Python code that only CUDA devices reach, with the emulator's kernels."""

import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import pydevsync
from pydevsync import _backends
from pydevsync._backends import loading
from pydevsync._backends.cuda import CudaBackend
from pydevsync._diagnostics.selftest import selftest, speeds
from pydevsync.testing import check_streams
from support import emulator
from support.numerics import assert_near, backward_both, exact, leaf

pytestmark = pytest.mark.virtual_gpus
GPUS = [torch.device("cuda", index) for index in range(4)]


@pytest.fixture
def like_real_gpus(monkeypatch, unprobed):
    """The back end is chosen and loaded as it is for real GPUs, and finds the emulator's module."""
    load_module = loading._module
    monkeypatch.setattr(_backends, "_host_memory_types", {"cpu"})
    monkeypatch.setattr(_backends, "_chosen", {})
    monkeypatch.setattr(
        loading, "_module", lambda kind: emulator.module() if kind == "cuda" else load_module(kind)
    )
    assert type(_backends.backend_for(GPUS[0])) is CudaBackend


def test_our_cuda_module_is_not_loaded_for_virtual_gpus():
    logits = leaf(4, 100, device=GPUS[1])
    labels = torch.arange(4).to(GPUS[0])
    assert_near(
        pydevsync.cross_entropy(logits, labels), F.cross_entropy(exact(logits), labels.cpu())
    )
    assert pydevsync.doctor().kernels["cuda:1"] == pydevsync.doctor().kernels["cpu"]
    assert "pydevsync._cuda" not in sys.modules


def test_the_loss_takes_the_raw_handle_of_the_current_stream(like_real_gpus):
    with check_streams(), torch.cuda.stream(torch.cuda.Stream(GPUS[2])):
        logits = leaf(5, 300, device=GPUS[2])
        reference = exact(logits)
        loss = pydevsync.cross_entropy(logits, torch.arange(5))
        expected = F.cross_entropy(reference, torch.arange(5))
        backward_both(loss, expected)
        assert_near(loss, expected)
        assert_near(logits.grad, reference.grad)


def test_the_fused_head_adds_16_bit_products_into_float32(like_real_gpus):
    hidden = leaf(300, 8, device=GPUS[1], dtype=torch.bfloat16, spread=1)
    weight = leaf(131, 8, device=GPUS[1], dtype=torch.bfloat16, spread=0.3)
    labels = torch.randint(131, (300,))
    exact_weight = exact(weight)
    with mock.patch.object(torch, "addmm", wraps=torch.addmm) as addmm:
        pydevsync.linear_cross_entropy(
            hidden, weight, labels, options=mock.Mock(batch_chunk_size=64)
        ).backward()
    F.cross_entropy(F.linear(exact(hidden), exact_weight), labels).backward()
    assert any(call.kwargs.get("out_dtype") == torch.float32 for call in addmm.call_args_list)
    torch.testing.assert_close(exact(weight.grad), exact_weight.grad, rtol=0.02, atol=1e-4)


@pytest.mark.parametrize("name", ["all_reduce", "reduce"])
def test_large_sums_go_through_torchs_nccl_module(like_real_gpus, name):
    inputs = [torch.randn(300_000, device=device) for device in GPUS]
    with mock.patch.object(torch.cuda.nccl, name, wraps=getattr(torch.cuda.nccl, name)) as nccl:
        if name == "reduce":
            total = pydevsync.reduce(inputs, GPUS[2])
        else:
            total = pydevsync.all_reduce(inputs)[2]
    assert nccl.call_count == 1 and total.device == GPUS[2]
    assert_near(total, sum(map(exact, inputs)))


@pytest.mark.parametrize("name", ["broadcast", "all_gather"])
def test_large_copies_go_through_torchs_nccl_module(like_real_gpus, name):
    pieces = [torch.randn(600_000).to(device, torch.bfloat16) for device in GPUS]
    with mock.patch.object(torch.cuda.nccl, name, wraps=getattr(torch.cuda.nccl, name)) as nccl:
        if name == "broadcast":
            expected = pieces[2].cpu()
            results = pydevsync.broadcast(pieces[2], GPUS)
        else:
            expected = torch.cat([piece.cpu() for piece in pieces])
            results = pydevsync.all_gather(pieces)
    assert nccl.call_count == 1
    assert all(torch.equal(result.cpu(), expected) for result in results)


def test_selftest_with_peer_kernels(like_real_gpus, monkeypatch, capsys):
    monkeypatch.setenv("PYDEVSYNC_PEER_KERNELS", "1")
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(speeds, "_CASES", [(4096, torch.float32)])
    assert selftest() == 0
    report, progress = capsys.readouterr()
    assert "pydevsync.distributed, 2 ranks" in progress and "is not checked" not in report
    assert "cuda:1 (Virtual GPU): cuda kernels" in report
    times = {line.split()[0]: line.count(" us") for line in report.splitlines() if " us" in line}
    without_nccl = dict.fromkeys(["scatter", "gather", "all_to_all"], 2)
    with_nccl = ["broadcast", "reduce", "all_reduce", "all_gather", "reduce_scatter"]
    assert times == without_nccl | dict.fromkeys(with_nccl, 3)


def test_replicas_get_different_dropout_masks():
    torch.manual_seed(0)
    masks = pydevsync.DataParallel(torch.nn.Dropout(), GPUS)(torch.ones(4, 100))
    assert len(masks.unique(dim=0)) == 4
