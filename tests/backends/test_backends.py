"""Which back end runs, and what is said when the right one cannot."""

import ctypes
import math
import mmap
import platform
import warnings
from unittest import mock

import pytest
import torch

import pydevsync
from pydevsync import _backends
from pydevsync._backends import loading
from support import emulator
from support.commands import run_python
from support.numerics import FLOATS


@pytest.fixture
def nothing_loaded(monkeypatch):
    """No back end has been chosen or loaded, and nothing has been warned of."""
    monkeypatch.setattr(_backends, "_chosen", {})
    monkeypatch.setattr(_backends, "_warned_reasons", set())
    loading._module.cache_clear()
    yield
    loading._module.cache_clear()


def test_the_widest_instruction_set_is_the_default(nothing_loaded):
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if platform.machine() in ("arm64", "aarch64"):
        expected = "neon"
    elif capability in ("avx2", "avx512"):
        expected = capability
    else:
        expected = "portable"
    assert _backends.backend_for(_backends.CPU).name == expected


@pytest.mark.parametrize("choice", ["portable", "reference"])
def test_the_setting_chooses(nothing_loaded, monkeypatch, choice):
    monkeypatch.setenv("PYDEVSYNC_KERNELS", choice)
    assert _backends.backend_for(_backends.CPU).name == choice


def test_a_wrong_setting(nothing_loaded, monkeypatch):
    monkeypatch.setenv("PYDEVSYNC_KERNELS", "fast")
    with pytest.raises(ValueError, match="PYDEVSYNC_KERNELS is 'fast'"):
        _backends.backend_for(_backends.CPU)


def test_a_missing_module_warns_once_or_is_an_error(nothing_loaded, monkeypatch):
    monkeypatch.setattr(loading, "build_report", lambda _: "not built, because of a test")
    logits = torch.zeros(400, 500)
    target = torch.zeros(400).long()
    with pytest.raises(pydevsync.BackendUnavailable, match=r"because of a test.*STRICT=1"):
        pydevsync.cross_entropy(logits, target)
    monkeypatch.delenv("PYDEVSYNC_STRICT")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert pydevsync.cross_entropy(logits, target).item() == pytest.approx(math.log(500))
    (warning,) = caught
    assert "because of a test" in str(warning.message)


def test_a_stale_build_is_refused(nothing_loaded, monkeypatch, tmp_path):
    report = loading.build_report("cpu")
    for folder in ("common", "cpu"):
        (tmp_path / "csrc" / folder).mkdir(parents=True)
        (tmp_path / "csrc" / folder / "loss.h").write_text("// edited")
    monkeypatch.setattr(loading, "_PACKAGE", tmp_path / "pydevsync")
    monkeypatch.setattr(loading, "build_report", lambda _: report)
    with pytest.raises(pydevsync.BackendUnavailable, match="csrc/ has changed"):
        _backends.backend_for(_backends.CPU)


def test_a_gpu_that_cannot_run_the_kernels_says_why(nothing_loaded):
    with pytest.raises(
        pydevsync.BackendUnavailable, match=r"cuda:99: .*(driver|CUDA error|nvcc|BUILD)"
    ):
        _backends.backend_for(torch.device("cuda:99"))


@pytest.mark.parametrize(
    ("number", "capability", "advice"),
    [
        (209, (7, 0), "CUDA 12 toolkit, and CUDAARCHS=70"),
        (209, (11, 0), "CUDAARCHS=110, and an nvcc that offers sm_110"),
        (98, (7, 5), "CUDAARCHS=75, and an nvcc that offers sm_75"),
        (222, (12, 1), "CUDAARCHS=121, and an nvcc that offers sm_121"),
        (35, (9, 0), "Update the driver"),
        (803, (9, 0), "Reboot"),
        (46, (9, 0), "Free cuda:1"),
        (999, (9, 0), "Check that nvidia-smi works"),
    ],
)
def test_the_advice_follows_the_number_of_the_cuda_error(monkeypatch, number, capability, advice):
    message = f"CUDA error {number} while loading the kernels"
    module = mock.Mock(why_unusable=lambda index: message)
    monkeypatch.setattr(loading, "_module", lambda device_type: module)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with pytest.raises(pydevsync.BackendUnavailable, match=message) as caught:
        loading.load_cuda(torch.device("cuda:1"))
    assert advice in caught.value.fix


@pytest.mark.virtual
def test_the_number_is_found_in_the_modules_own_message(emulated, monkeypatch):
    monkeypatch.setattr(loading, "_module", lambda device_type: emulator.module())
    driver_too_old = 35
    emulated.pds_fail_after(0, driver_too_old)
    with pytest.raises(pydevsync.BackendUnavailable, match="Update the driver"):
        loading.load_cuda(torch.device("cuda:0"))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("backend", ["portable", "avx2", "avx512", "neon"], indirect=True)
def test_cpu_kernels_read_neither_an_ignored_row_nor_past_a_rows_end(backend, dtype):
    """The second row fills a page that cannot be read, and the first ends against it."""
    page = mmap.PAGESIZE
    classes = 333
    memory = torch.frombuffer(mmap.mmap(-1, 2 * page), dtype=dtype)
    first = page // dtype.itemsize - classes
    logits = memory[first : first + 2 * classes].view(2, classes).requires_grad_()
    second_page = ctypes.c_void_p(memory.data_ptr() + page)
    no_access = 0
    assert ctypes.CDLL(None).mprotect(second_page, ctypes.c_size_t(page), no_access) == 0
    for options in ({}, {"softcap": 9.0, "label_smoothing": 0.1}):
        loss = pydevsync.cross_entropy(logits, torch.tensor([3, -100]), **options)
        (gradient,) = torch.autograd.grad(loss, logits)
        assert loss.item() == pytest.approx(math.log(classes), rel=0.01)
        assert not gradient[1].any()


@pytest.mark.slow
def test_importing_loads_no_kernels_and_a_forked_child_works():
    done = run_python("""
        import os, sys, torch, pydevsync
        assert not {"pydevsync._cpu", "pydevsync._cuda", "pydevsync.testing"} & set(sys.modules)
        assert "torch._dynamo" not in sys.modules
        x, y = torch.randn(300, 500), torch.zeros(300).long()
        loss = pydevsync.cross_entropy(x, y)
        assert "pydevsync._cpu" in sys.modules and "pydevsync._cuda" not in sys.modules
        if os.fork() == 0:
            torch.set_num_threads(1)  # as a DataLoader's worker does
            os._exit(int(pydevsync.cross_entropy(x, y) != loss))
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert done.returncode == 0, done.stderr
