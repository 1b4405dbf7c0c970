"""How pydevsync run reads its command line, and what it imports to do so."""

import json
import sys

import pytest

from pydevsync import _cli
from pydevsync._cli import run
from pydevsync.testing import _machine
from support.commands import PYDEVSYNC, RUN, finish

PROGRAM = """
import json, os, sys
python = {
    "argv": sys.argv,
    "flags": str(sys.flags),
    "-W": sys.warnoptions,
    "-X": sys._xoptions,
    "-u": sys.stdout.write_through,
}
print(json.dumps({"python": python, "features": os.environ.get("PYDEVSYNC_RUN", "").split(",")}))
"""
# Arguments of the program that look like options of run, or of Python.
LOOKALIKES = ["--no-ddp", "--fail-fast", "-m", "-I", "--", "-h", "a b; $HOME", ""]


@pytest.fixture
def folder(tmp_path):
    for name in ("program.py", "-dashed.py"):
        (tmp_path / name).write_text(PROGRAM)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["-u", "--no-align", "program.py"],
        ["--no-align", "-mprogram"],
        ["-OO", "--no-align", "-Bum", "program"],
        ["--no-align", "-ubmprogram"],
        ["-W", "error", "--no-align", "-Wignore::UserWarning", "-X", "dev", "-Xutf8", "program.py"],
        ["-uX", "-I", "-XIES", "--no-align", "program.py"],
        ["--check-hash-based-pycs", "always", "--no-align", "program.py"],
        ["--no-align", "-c", PROGRAM],
        ["--no-align", f"-uc{PROGRAM}"],
        ["--no-align", "-s", "--", "-dashed.py"],
        ["--no-align", "-"],
        ["-m", "--no-align", "program"],
    ],
    ids=lambda words: " ".join(words).replace(PROGRAM, "code"),
)
def test_python_gets_its_options_and_the_program_its_arguments(folder, words):
    for_python = [word for word in words if word != "--no-align"]
    plain = finish([sys.executable, *for_python, *LOOKALIKES], cwd=folder, stdin=PROGRAM)
    ours = finish([*RUN, *words, *LOOKALIKES], cwd=folder, stdin=PROGRAM)

    assert (ours.returncode, ours.stderr) == (0, "")
    seen = json.loads(ours.stdout)
    assert seen["python"] == json.loads(plain.stdout)["python"]
    assert seen["python"]["argv"][1:] == LOOKALIKES
    assert "ddp" in seen["features"]
    assert "align" not in seen["features"]


@pytest.mark.parametrize(
    "words", [["--virtual-gpus", "2", "-u", "--gpu-memory=1KiB"], ["-u", "--virtual-gpus=2"]]
)
def test_the_value_of_an_option_is_not_the_program(monkeypatch, words):
    calls = []

    def exec_python(options):
        calls.append((options.python_arguments, options.virtual_gpus))
        sys.exit()

    monkeypatch.setattr(run, "exec_python", exec_python)
    with pytest.raises(SystemExit):
        _cli.main(["run", *words, "program.py", "--virtual-gpus", "3"])
    assert calls == [(["-u", "program.py", "--virtual-gpus", "3"], 2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["-I", "program.py"], "with -I, Python ignores PYTHONPATH"),
        (["-uEm", "program"], "with -E, Python ignores PYTHONPATH"),
        (["-Sc", "pass"], "with -S, Python does not import sitecustomize"),
        (["-u"], "name a script"),
        (["-m"], "name a script"),
        (["-c"], "name a script"),
        (["-W", "program.py"], "name a script"),
        (["--"], "name a script"),
        (["--fail", "program.py"], "unrecognized arguments: --fail"),
        (["--virtual-gpus"], "expected one argument"),
        (["--virtual-gpus", _machine.MAX_DEVICES + 1, "x.py"], f"1 to {_machine.MAX_DEVICES}."),
    ],
    ids=str,
)
def test_a_command_line_that_cannot_work_is_refused(folder, words, complaint):
    done = finish([*RUN, *words], cwd=folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


def test_skipping_the_site_packages_that_hold_us_is_refused(monkeypatch, capsys):
    monkeypatch.setattr("site.getusersitepackages", lambda: str(run.PACKAGE_FOLDER.parent))
    monkeypatch.setattr(run, "exec_python", None)
    with pytest.raises(SystemExit):
        _cli.main(["run", "-s", "program.py"])
    assert "with -s, Python skips" in capsys.readouterr().err


@pytest.mark.slow
def test_options_that_need_no_program():
    assert finish([*RUN, "-V"]).stdout.startswith("Python 3.")
    assert "--fail-fast" in finish([*RUN, "-u", "-h"]).stdout
    assert finish([*RUN, "-qi"], stdin="6 * 7\n").stdout == "42\n"


@pytest.mark.slow
def test_the_command_starts_a_program_without_importing_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    code = "import multiprocessing; print('ran')"
    done = finish([*RUN, "--fail-fast", "-c", code], cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "ran\n", "")
    assert finish([*PYDEVSYNC, "doctor"], cwd=tmp_path).stderr == "torch was imported\n"


@pytest.mark.slow
def test_the_virtual_gpus_are_imported_only_on_request():
    """They subclass gloo's process group, which a torch without torch.distributed lacks."""
    done = finish(
        [*RUN, "-c", "import sys, torch; print('pydevsync.testing._cuda' in sys.modules)"]
    )
    assert (done.stdout, done.stderr) == ("False\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["torch, pydevsync", "pydevsync, torch"])
def test_with_nothing_to_repair_nothing_is_said(imports):
    code = f"import {imports}; print(issubclass(torch.nn.DataParallel, pydevsync.DataParallel))"
    done = finish([*RUN, "-c", code])
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")
