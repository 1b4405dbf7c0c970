"""scripts/check_gpu.py: one real rehearsal, and stand-in commands for what can go wrong."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import types
from pathlib import Path

import psutil
import pytest

import pydevsync
from support.paths import ROOT

SCRIPTS = ROOT / "scripts"
sys.path.insert(0, str(SCRIPTS))

from check_gpu import check  # noqa: E402
from gpu_check import build, runner, stages  # noqa: E402
from gpu_check.runner import Stage  # noqa: E402

ALL_STAGES = ["facts", "build", "selftest", "kernels", "speed", "sanitize", "suite"]
SLEEP = "import time; time.sleep(300)"


def python(code):
    """Return a command that runs this code."""
    return [sys.executable, "-c", textwrap.dedent(code)]


def stand_in(name, code="print('fine')", **options):
    """Return a stage that only runs this code."""
    return Stage(name, [python(code)], **options)


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text())


def statuses(folder):
    return {name: stage["status"] for name, stage in summary_in(folder)["stages"].items()}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.virtual
def test_a_rehearsal(tmp_path):
    def native_module_times():
        package = Path(pydevsync.__file__).parent
        return {path: path.stat().st_mtime_ns for path in package.glob("*.so")}

    times_before = native_module_times()
    command = [sys.executable, SCRIPTS / "check_gpu.py", "--rehearse", "--out", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)

    assert process.returncode == 0, process.stdout + process.stderr
    assert statuses(tmp_path) == dict.fromkeys(ALL_STAGES, "passed")
    assert len(list(tmp_path.iterdir())) == len(ALL_STAGES) + 1  # the logs and the summary
    assert len(process.stdout.splitlines()) < 40
    assert process.stdout.endswith("No stage is left.\n")
    assert "virt:0: cuda kernels" in (tmp_path / "selftest.log").read_text()
    recorded = summary_in(tmp_path)["stages"]
    assert recorded["facts"]["results"]["facts"]["copy, GB/s read plus written"] > 0
    for family in ("loss", "fused_head"):
        for case in recorded["speed"]["results"][family]["cases"]:
            assert f"\n{case['case']}: " in process.stdout
        assert len(recorded["speed"]["results"][family]["cases"]) >= 3
    assert len(recorded["speed"]["results"]["post_training"]["cases"]) == 7
    assert native_module_times() == times_before


@pytest.mark.slow
def test_a_failure_does_not_stop_later_stages(tmp_path, capsys):
    plan = [stand_in("kernels", "exit('2 failed')"), stand_in("speed")]
    assert check(plan, tmp_path, 60, rehearse=False) == 1
    assert statuses(tmp_path) == {"kernels": "failed", "speed": "passed"}
    assert (tmp_path / "kernels.log").read_text() == "2 failed\n"
    output = capsys.readouterr().out
    assert "exit status 1; 2 failed" in output
    assert output.endswith("Left: --stages kernels\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "limit", "status"), [("exit(1)", 60, "failed"), (SLEEP, 0.2, "timed out")]
)
def test_without_a_build_nothing_else_runs(tmp_path, code, limit, status):
    plan = stages.plan(["build", "speed"], tmp_path, rehearse=False)
    build_stage, _speed_stage = plan
    build_stage.commands = [python(code)]
    build_stage.time_limit = limit
    assert check(plan, tmp_path, 60, rehearse=False) == 1
    assert statuses(tmp_path) == {"build": status, "speed": "not run"}


@pytest.mark.slow
def test_a_stage_past_its_limit_ends_with_all_its_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_GRACE_SECONDS", 0.2)
    ignores_signals = ["sh", "-c", "trap '' INT TERM; sleep 300 & echo $!; wait"]
    plan = [Stage("kernels", [ignores_signals], time_limit=1), stand_in("speed")]
    assert check(plan, tmp_path, 60, rehearse=True) == 1
    assert statuses(tmp_path) == {"kernels": "timed out", "speed": "passed"}
    wait_until(lambda: has_ended(int((tmp_path / "kernels.log").read_text())))


@pytest.mark.slow
def test_a_failure_is_not_hidden_by_a_slower_command(tmp_path):
    plan = [Stage("sanitize", [["false"], ["sleep", "300"]], time_limit=1)]
    assert check(plan, tmp_path, 60, rehearse=False) == 1
    assert statuses(tmp_path) == {"sanitize": "failed"}


@pytest.mark.slow
def test_the_overall_deadline(tmp_path, capsys):
    plan = [stand_in("kernels", SLEEP), stand_in("speed")]
    assert check(plan, tmp_path, 0.3, rehearse=False) == 1
    assert statuses(tmp_path) == {"kernels": "timed out", "speed": "not run"}
    assert capsys.readouterr().out.endswith("Left: --stages kernels,speed\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, "timed out"), (signal.SIGKILL, "running")]
)
def test_being_cut_off_keeps_what_there_is(tmp_path, number, status):
    """The second stage has written a figure, its own process id, and then hangs."""
    hang = f"echo $$ > {tmp_path}/new && mv {tmp_path}/new {tmp_path}/pid.json; exec sleep 300"
    driver = python(f"""
        from pathlib import Path
        from check_gpu import Stage, check
        folder = Path({str(tmp_path)!r})
        plan = [
            Stage("build", [["true"]]),
            Stage("kernels", [["sh", "-c", {hang!r}]], results_folder=folder),
            Stage("suite", [["true"]]),
        ]
        exit(check(plan, folder / "out", 300, rehearse=False))
    """)
    out = tmp_path / "out"

    def recorded_pid():
        if not (out / "summary.json").exists():
            return None
        return summary_in(out)["stages"]["kernels"].get("results", {}).get("pid")

    with subprocess.Popen(driver, cwd=SCRIPTS, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until(recorded_pid)
        finally:
            process.send_signal(number)
        output, _errors = process.communicate()
    if number == signal.SIGKILL:
        os.kill(recorded_pid(), signal.SIGKILL)
    else:
        assert process.returncode == 1
        assert output.endswith("Left: --stages kernels,suite\n")
        assert has_ended(recorded_pid())
    assert statuses(out) == {"build": "passed", "kernels": status, "suite": "not run"}


@pytest.mark.slow
def test_a_second_run_keeps_the_stages_that_it_leaves_out(tmp_path):
    check([stand_in("facts"), stand_in("kernels", "exit(1)")], tmp_path, 60, rehearse=False)
    assert check([stand_in("kernels")], tmp_path, 60, rehearse=False) == 0
    assert summary_in(tmp_path)["earlier runs"]["facts"]["status"] == "passed"
    assert (tmp_path / "kernels.log").read_text() == "fine\n"


@pytest.mark.slow
def test_the_suite_runs_beside_the_sanitizer(tmp_path):
    """Each stage waits for a file that the other writes."""
    _build_stage, *plan = stages.plan(["sanitize", "suite"], tmp_path, rehearse=False)
    for stage, other in zip(plan, reversed(plan), strict=True):
        meet = f"cd {tmp_path}; touch {stage.name}; until [ -e {other.name} ]; do sleep 0.01; done"
        stage.commands = [["sh", "-c", meet]]
    assert check(plan, tmp_path, 20, rehearse=False) == 0


def sanitize_with(script, folder, monkeypatch):
    """Run the real sanitize stage, with a shell script for compute-sanitizer, or with none."""
    sanitizer = folder / "compute-sanitizer"
    if script is not None:
        sanitizer.write_text(f"#!/bin/sh\n{script}\n")
        sanitizer.chmod(0o755)
    monkeypatch.setattr(stages, "find_cuda_tool", lambda name: str(folder / name))
    _build_stage, *plan = stages.plan(["sanitize"], folder, rehearse=False)
    return check(plan, folder, 60, rehearse=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("true", "passed"),
        ("echo 'Error: Device not supported. Please refer to'; echo 999; exit 1", "unavailable"),
        (None, "unavailable"),
        ('[ "$1" != --tool=racecheck ]', "failed"),
    ],
)
def test_what_the_sanitizer_says(tmp_path, monkeypatch, script, status):
    exit_status = sanitize_with(script, tmp_path, monkeypatch)
    assert statuses(tmp_path) == {"sanitize": status}
    assert exit_status == (0 if status == "passed" else 1)


@pytest.mark.slow
def test_the_sanitizer_sees_each_allocation_and_only_initcheck_sees_torch(tmp_path, monkeypatch):
    script = 'echo "$PYTORCH_NO_CUDA_MEMORY_CACHING $PYDEVSYNC_STRICT $HF_HUB_OFFLINE $*"'
    sanitize_with(script, tmp_path, monkeypatch)
    calls = sorted((tmp_path / "sanitize.log").read_text().splitlines())
    for call, tool in zip(calls, ["initcheck", "memcheck", "racecheck", "synccheck"], strict=True):
        assert call.startswith(f"1 1 1 --tool={tool} ")
        assert "--error-exitcode=1" in call
        assert ("--kernel-name kns=pydevsync" in call) == (tool != "initcheck")


@pytest.mark.slow
def test_an_unavailable_stage_does_not_fail_a_rehearsal(tmp_path):
    plan = [Stage("sanitize", [[str(tmp_path / "absent")]])]
    assert check(plan, tmp_path, 60, rehearse=True) == 0


def test_a_group_of_zombies_on_macos_is_no_error(monkeypatch):
    def refuse(group, number):
        raise PermissionError

    monkeypatch.setattr(os, "killpg", refuse)
    runner._signal_group(types.SimpleNamespace(pid=os.getpid()), 0)


def test_a_stage_that_needs_the_module_brings_the_build(tmp_path):
    (facts,) = stages.plan(["facts"], tmp_path, rehearse=False)
    implied, speed = stages.plan(["speed"], tmp_path, rehearse=False)
    (chosen,) = stages.plan(["build"], tmp_path, rehearse=False)
    assert [facts.name, implied.name, speed.name] == ["facts", "build", "speed"]
    assert implied.commands[0] == [*chosen.commands[0], "--if-needed"]


@pytest.mark.parametrize("stale", [False, True])
def test_only_a_missing_or_stale_module_is_built_again(monkeypatch, stale):
    def load_backend(device):
        if stale and device.type == "cuda":
            raise pydevsync.BackendUnavailable("csrc/ has changed")

    builds = []

    def pip(command, env, check):
        builds.append((env["PYDEVSYNC_BUILD"], env["CUDAARCHS"], env["CUDAFLAGS"]))
        return subprocess.CompletedProcess(command, 3)

    monkeypatch.setattr("pydevsync._backends.load_backend", load_backend)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(build, "ROOT", Path(pydevsync.__path__[0]).resolve().parent)
    monkeypatch.setattr(subprocess, "run", pip)
    monkeypatch.setattr(sys, "argv", ["build", "--if-needed"])
    monkeypatch.delenv("CUDAARCHS", raising=False)
    monkeypatch.delenv("CUDAFLAGS", raising=False)
    assert build.main() == (3 if stale else 0)
    assert builds == ([("cuda", "90", "-lineinfo")] if stale else [])


@pytest.mark.slow
def test_the_command_imports_neither_torch_nor_the_project():
    code = "import sys, check_gpu; print(sorted({'torch', 'pydevsync'} & set(sys.modules)))"
    assert subprocess.check_output(python(code), cwd=SCRIPTS, text=True) == "[]\n"


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--stages=speed,sped", "--seconds=0", "--seconds=nan"])
def test_a_bad_option_runs_nothing(tmp_path, option):
    command = [sys.executable, SCRIPTS / "check_gpu.py", "--out", tmp_path / "out", option]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2
    assert not (tmp_path / "out").exists()
