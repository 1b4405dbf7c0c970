"""What conftest.py sets up, and which tests it selects."""

import shutil

import pytest
import torch

from support.commands import run_python
from support.paths import TESTS

SAMPLE = """
import pytest

def test_no_device(request): assert "device" not in request.keywords
def test_backends(backend, request): assert "device" in request.keywords
def test_one_device(devices, request): assert "device" in request.keywords
@pytest.mark.virtual
def test_virtual(devices): assert devices[0].type != "cuda"
@pytest.mark.distinct_devices(2)
def test_two_devices(devices): assert devices[0] != devices[1]
"""

# One virtual device stands in for the GPU.
WITH_ONE_GPU = """
    import sys, pytest, torch, pydevsync.testing
    pydevsync.testing.enable_virtual_devices(1)
    answers = iter([True])
    torch.cuda.is_available = lambda: next(answers, False)
    sys.exit(pytest.main(sys.argv[1:]))
"""

# It prints the visible GPUs at the moment when torch is imported.
WATCHING_THE_IMPORT = """
    import os, sys, pytest

    def watch(event, arguments):
        if event == "import" and arguments[0] == "torch":
            print("visible:", repr(os.environ["CUDA_VISIBLE_DEVICES"]), file=sys.__stderr__)
            os._exit(0)

    sys.addaudithook(watch)
    pytest.main(sys.argv[1:])
"""


def test_tf32_is_off():
    assert not torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.slow
@pytest.mark.parametrize(("options", "visible"), [([], ""), (["--gpu"], "3")])
def test_gpus_are_hidden_before_torch_is_imported(options, visible):
    done = run_python(WATCHING_THE_IMPORT, "-s", __file__, *options, CUDA_VISIBLE_DEVICES="3")
    assert f"visible: {visible!r}" in done.stderr


@pytest.mark.virtual
def test_what_runs_on_one_gpu(tmp_path):
    for path in ("../pyproject.toml", "conftest.py"):
        shutil.copy(TESTS / path, tmp_path)
    shutil.copytree(TESTS / "support", tmp_path / "support")
    (tmp_path / "test_sample.py").write_text(SAMPLE)

    done = run_python(WITH_ONE_GPU, "test_sample.py", "--gpu", "-v", cwd=tmp_path)

    assert done.returncode == 0, done.stdout + done.stderr
    lines = [line.partition("::")[2] for line in done.stdout.splitlines() if "::" in line]
    assert dict(line.split()[:2] for line in lines) == {
        "test_no_device": "PASSED",
        "test_backends[cuda]": "PASSED",
        "test_one_device": "PASSED",
        "test_two_devices": "SKIPPED",
    }
    assert "With one GPU, nothing ran between two" in done.stdout
    assert "skipped for want of more GPUs: 1." in done.stdout
