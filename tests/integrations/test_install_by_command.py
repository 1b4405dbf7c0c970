"""Programs get install() and its options from `pydevsync run`, with no edits."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from support.paths import TESTS

pytestmark = pytest.mark.slow

SCENARIOS = TESTS / "scenarios"


def python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=300,
        env={**os.environ, **environment},
    )


def run(*arguments, **options):
    return python("-m", "pydevsync", "run", *arguments, **options)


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


@pytest.mark.parametrize("program", [["pkg/program.py"], ["-m", "pkg.program"]], ids=" ".join)
def test_the_program_sees_what_python_shows_it(tmp_path, program):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "sitecustomize.py").write_text("own = True")
    (tmp_path / "pkg" / "program.py").write_text(
        "import sys, sitecustomize\n"
        "print(sys.argv, sys.path, __name__, __file__, 'torch' in sys.modules, sitecustomize.own)\n"
        "sys.exit(7)"
    )
    arguments = *program, "--no-ddp", "-m", "a b; $HOME", "--", "--help"
    actual = run(*arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path))
    expected = python(*arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert (actual.returncode, actual.stdout, actual.stderr) == (7, expected.stdout, "")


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


def test_the_doctor_command():
    command = [sys.executable, "-m", "pydevsync", "doctor", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    assert report["findings"] == [] and report["kernels"]["cpu"] != "reference"
