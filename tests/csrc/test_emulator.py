"""The CUDA kernels under ASan and UBSan, and proof that the emulator finds planted faults."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import pydevsync
from support import emulator
from support.numerics import assert_near, backward_both, exact, leaf
from support.paths import ROOT

pytestmark = pytest.mark.virtual
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="preloads Linux's libasan.so")


@pytest.mark.parametrize("order", emulator.ORDERS)
@pytest.mark.parametrize("inplace", [False, "forward"])
def test_any_order_of_warps(emulated, devices, order, inplace):
    logits, target = leaf(3, 9001, device=devices[0]), torch.tensor([0, 9000, 17])
    reference = exact(logits)
    emulated.pds_set_order(emulator.ORDERS[order])
    try:
        loss = pydevsync.cross_entropy(logits * 1, target, inplace=inplace)
        expected = F.cross_entropy(reference, target)
        backward_both(loss, expected)
    finally:
        emulated.pds_set_order(emulator.ORDERS["shuffled"])
    assert_near(loss, expected)
    assert_near(logits.grad, reference.grad)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A copy of the sources, in which faults can be planted."""
    copy = tmp_path_factory.mktemp("sources")
    for folder in ("csrc", "cmake", "pydevsync/testing/csrc"):
        shutil.copytree(ROOT / folder, copy / folder)
    shutil.copy(ROOT / "CMakeLists.txt", copy)
    return copy


def run_sanitized(sources, *selection):
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "EMULATOR_MODULE": emulator.build(sources, sources / "build", sanitize=True),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-xq", "--capture=sys", "-pno:cacheprovider", *selection],
        cwd=ROOT / "tests",
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )


@needs_linux
def test_the_kernels_are_clean_under_the_sanitizers(sources):
    selection = (
        "emulated and not (thread_count or overflow or confident or beyond or excl or absent)"
    )
    files = (
        "loss/test_loss_values.py",
        "loss/test_loss_errors.py",
        "loss/test_loss_inplace.py",
        "backends/test_bulk_kernels.py",
        "backends/test_fingerprints.py",
        "loss/test_sharded_loss.py",
        "loss/test_token_statistics.py",
        "loss/test_divergence.py",
    )
    schedule = "transport/test_schedules.py::test_one_gpu_can_play_every_part_of_a_schedule"
    done = run_sanitized(sources, *files, schedule, "-k", selection)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_linux
@pytest.mark.parametrize(
    ("file", "right", "wrong", "report"),
    [
        ("block.h", "__syncthreads();", "", "Tensor-likes are not close|Scalars are not close"),
        ("loss_in_place.cu", "__syncthreads();", "", "are not close"),
        (
            "loss_forward.cu",
            "for (; c < end; c += group)",
            "for (; c <= end; c += group)",
            "heap-buffer-overflow",
        ),
    ],
    ids=["a deleted barrier", "a row overwritten too soon", "a read past the end"],
)
def test_a_planted_fault_is_caught(sources, file, right, wrong, report):
    path = sources / "csrc" / "cuda" / file
    original = path.read_text()
    assert original.count(right) == 1
    path.write_text(original.replace(right, wrong))
    try:
        done = run_sanitized(sources, "csrc/test_emulator.py::test_any_order_of_warps")
    finally:
        path.write_text(original)
    assert done.returncode != 0
    assert any(words in done.stdout + done.stderr for words in report.split("|"))
