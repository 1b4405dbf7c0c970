"""install, and the pydevsync run command."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pydevsync
from pydevsync._parallel import batching
from support.commands import run_python
from support.paths import TESTS

SCENARIOS = TESTS / "scenarios"


def watched():
    """Return what install may change beside its patches, which test_patches.py watches."""
    return list(sys.meta_path), torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.virtual
def test_install_and_uninstall(devices):
    def mixed():
        return (torch.ones(2, device=devices[0]) + torch.ones(2, device=devices[1])).tolist()

    before = watched()
    try:
        with torch.device("cpu"):
            pydevsync.install()
        pydevsync.install()
        assert issubclass(torch.nn.DataParallel, pydevsync.DataParallel)
        assert torch.nn.parallel.replicate is pydevsync.replicate
        pool = ThreadPoolExecutor(1)
        assert mixed() == pool.submit(mixed).result() == [2, 2]
    finally:
        pydevsync.uninstall()
    pydevsync.uninstall()
    assert watched() == before
    for attempt in (mixed, pool.submit(mixed).result):
        with pytest.raises(RuntimeError, match="Expected all tensors"):
            attempt()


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


def run(*arguments, wrapped=True, cwd=None, **environment):
    command = [sys.executable, *["-m", "pydevsync", "run"] * wrapped, *map(str, arguments)]
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=300,
        env={**os.environ, **environment},
    )


@pytest.mark.virtual
@pytest.mark.parametrize("name", sorted(path.stem for path in SCENARIOS.glob("*.py")))
def test_the_reported_programs_run_unedited(name):
    if name == "moved_after_split":
        pytest.importorskip("peft")
    done = run(SCENARIOS / f"{name}.py")
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["ok"]), done.stderr
    if name == "split_seq2seq":
        (moved,) = [line for line in done.stderr.splitlines() if " moves, " in line]
        assert moved.endswith(f"cross_entropy, virt:0 to virt:7, 4 moves, {4 * 36 * 8:,} bytes")
    assert done.stderr.count("were dropped") == (2 if name == "ddp_without_gpu" else 0)


@pytest.mark.parametrize("how", [["pkg/program.py"], ["-m", "pkg.program"]], ids=" ".join)
def test_the_program_sees_what_python_shows_it(tmp_path, how):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "sitecustomize.py").write_text("own = True")
    (tmp_path / "pkg" / "program.py").write_text(
        "import sys, sitecustomize\n"
        "print(sys.argv, sys.path, __name__, __file__, 'torch' in sys.modules, sitecustomize.own)\n"
        "sys.exit(7)"
    )
    arguments = *how, "--no-ddp", "-m", "a b; $HOME", "--", "--help"
    ours, plain = (
        run(*arguments, wrapped=w, cwd=tmp_path, PYTHONPATH=str(tmp_path)) for w in (True, False)
    )
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")


def test_flags_children_and_signals(tmp_path):
    program = """
        import os, signal, subprocess, sys
        code = "import pydevsync, torch; print(issubclass(torch.nn.DataParallel, pydevsync.DataParallel), torch.overrides.has_torch_function((torch.ones(1),)))"
        subprocess.run([sys.executable, "-c", code])
        os.kill(os.getpid(), signal.SIGTERM)
    """  # noqa: E501
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    done = run("--no-align", "--no-missing-devices", tmp_path / "program.py")
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "True False\n"), done.stderr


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


def test_the_doctor_command():
    command = [sys.executable, "-m", "pydevsync", "doctor", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    assert report["findings"] == [] and report["kernels"]["cpu"] != "reference"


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


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "True 1073741824"),
        (["--no-check", "--max-bytes", "3GiB"], "False 3221225472"),
        (["--no-repairs", "--no-check"], "False None"),
    ],
    ids=str,
)
def test_run_passes_on_the_check_and_the_limit(options, expected):
    code = """
        import pydevsync
        from pydevsync._align.mode import current_policy
        from pydevsync._parallel import batching
        print(batching.checks_allowed, getattr(current_policy(), "max_bytes", None))
    """
    done = run(*options, "-c", textwrap.dedent(code))
    assert (done.stdout.strip(), done.stderr) == (expected, "")


@pytest.mark.parametrize("options", [[], ["--no-repairs"]], ids=str)
def test_run_passes_on_the_pipeline(options):
    code = """
        import accelerate
        from pydevsync._integrations import auto_pipeline
        print(hasattr(accelerate.dispatch_model, "__wrapped__"), auto_pipeline._micro_batches)
    """
    done = run("--pipeline", "--micro-batches", "3", *options, "-c", textwrap.dedent(code))
    assert done.stdout.split() == ["True", "3"], done.stderr


@pytest.mark.parametrize("options", [["--micro-batches=2"], ["--pipeline", "--micro-batches=0"]])
def test_run_refuses_a_count_of_micro_batches_that_cannot_apply(options):
    done = run(*options, "-c", "print('ran')")
    assert (done.returncode, done.stdout) == (2, "") and "--micro-batches" in done.stderr
