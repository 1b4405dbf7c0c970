"""selftest launches every CUDA kernel, calls every collective, and fails when it should."""

import inspect

import pytest
import torch

import pydevsync
from pydevsync import _backends
from pydevsync._backends import CPU, loading
from pydevsync._collectives import functions
from pydevsync._diagnostics import selftest
from pydevsync._diagnostics.selftest import bulk, losses, ranks, transfers, values
from pydevsync._diagnostics.selftest.checks import Check, run_checks
from support import emulator


@pytest.fixture(autouse=True)
def _restore_tf32():
    precision = torch.get_float32_matmul_precision()
    cudnn = torch.backends.cudnn.allow_tf32
    yield
    torch.set_float32_matmul_precision(precision)
    torch.backends.cudnn.allow_tf32 = cudnn


@pytest.mark.virtual
def test_every_kernel_is_launched(emulated, devices):
    kernels = set(emulator.kernel_addresses())
    # Only the empty kernel, which is never launched, may be missing from the symbols.
    assert len(emulator.kernel_names() - {kernel.split("<")[0] for kernel in kernels}) == 1
    emulator.take_launched_kernels()
    assert not emulator.take_launched_kernels()

    outcome = run_checks(list(selftest.kernel_checks(devices[1])))

    assert outcome.failures == []
    assert kernels - emulator.take_launched_kernels() == set()


def test_tf32_is_off_in_the_checks():
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = True
    seen = []

    def look():
        seen.extend([torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32])

    run_checks([Check("look", look)])
    assert seen == [False, False]


COLLECTIVES = [name for name in pydevsync.distributed.__all__ if name != "sharded_cross_entropy"]


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_wrong_collective_fails(monkeypatch, name):
    collective = getattr(functions, name)

    def doubling(inputs, *args, **kwargs):
        doubled = 2 * inputs if isinstance(inputs, torch.Tensor) else [2 * x for x in inputs]
        return collective(doubled, *args, **kwargs)

    monkeypatch.setattr(transfers, "TRANSFER_SHAPES", [(4, 3)])
    checks = [check for check in transfers.checks([]) if check.name.endswith(", float32")]
    assert run_checks(checks).failures == []
    monkeypatch.setattr(functions, name, doubling)
    failure, *_ = run_checks(checks).failures
    assert name.rstrip("_") in failure and "is wrong by" in failure


def test_the_ranks_call_all_of_pydevsync_distributed():
    """testing/on_virtual_gpus/test_our_cuda_branches.py runs them."""
    source = inspect.getsource(ranks)
    assert [
        name for name in pydevsync.distributed.__all__ if f"distributed.{name}(" not in source
    ] == []


def test_no_rank_is_started_over_a_bad_pair(monkeypatch, capsys):
    monkeypatch.setattr(ranks.links.health, "is_direct", lambda source, target: source.index == 0)
    monkeypatch.setattr(ranks, "launch", None)
    (check,) = ranks.checks([torch.device("cuda:0"), torch.device("cuda:1")])
    check.run()
    assert "pydevsync.distributed is not checked" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("mode", [False, True, "forward"])
def test_a_lost_incoming_gradient_fails_in_each_mode(monkeypatch, mode):
    def forgetful(*operands, inplace, **options):
        loss = pydevsync.cross_entropy(*operands, inplace=inplace, **options)
        if inplace == mode:
            loss.register_hook(torch.ones_like)
        return loss

    monkeypatch.setattr(losses, "cross_entropy", forgetful)
    checks = [check for check in losses.checks(CPU) if "rows with gaps" in check.name]
    failures = run_checks(checks).failures
    assert len(failures) == len(checks) > 0
    assert all(f"with inplace={mode!r}," in failure for failure in failures)


@pytest.mark.parametrize("wrong", [0.0, torch.nan])
def test_a_small_probability_counts_beside_the_label(wrong):
    expected = torch.tensor([-1.0, 1e-3], dtype=torch.float64)
    values.compare(expected.bfloat16(), expected)
    with pytest.raises(AssertionError, match="is wrong by"):
        values.compare(torch.tensor([-1.0, wrong], dtype=torch.bfloat16), expected)


@pytest.mark.filterwarnings("ignore:pydevsync. the native kernels cannot run")
@pytest.mark.parametrize(
    ("kernels", "strict", "status", "words"),
    [
        ("auto", "0", 1, "FAILED kernels, cuda:0: the CUDA kernels did not load"),
        ("auto", "1", 1, "FAILED pydevsync: the native kernels cannot run on cuda:0"),
        ("reference", "0", 0, "3 of 3 checks passed"),
    ],
)
def test_a_gpu_without_its_kernels(monkeypatch, capsys, kernels, strict, status, words):
    def refuse(device):
        raise pydevsync.BackendUnavailable("they were not built")

    monkeypatch.setenv("PYDEVSYNC_KERNELS", kernels)
    monkeypatch.setenv("PYDEVSYNC_STRICT", strict)
    monkeypatch.setattr(_backends, "_chosen", {})
    monkeypatch.setattr(loading, "load_cuda", refuse)
    # The GPU is only a name, so whatever would put a tensor on it is left out.
    monkeypatch.setattr(selftest, "accelerators", lambda: [torch.device("cuda:0")])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    monkeypatch.setattr(selftest.links, "measure", lambda source, target: "")
    for module in (losses, selftest.tokens, bulk, transfers):
        monkeypatch.setattr(module, "checks", lambda devices: [])

    assert selftest.selftest() == status
    assert words in capsys.readouterr().out
