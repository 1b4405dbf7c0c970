"""The parts of the pydevsync command other than run."""

import json
import sys

import pytest

import pydevsync
from pydevsync import _cli
from support.commands import PYDEVSYNC, finish

VERSION_LINE = f"pydevsync {pydevsync.__version__}\n"


@pytest.mark.slow
def test_the_version_is_printed_without_importing_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    done = finish([*PYDEVSYNC, "--version"], cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, VERSION_LINE, "")


@pytest.mark.slow
def test_the_module_prints_the_version_too():
    done = finish([sys.executable, "-m", "pydevsync", "--version"])
    assert (done.returncode, done.stdout) == (0, VERSION_LINE)


def test_doctor_reports_the_version_first(monkeypatch, capsys):
    monkeypatch.setattr("pydevsync._diagnostics.doctor.accelerators", list)
    assert _cli.main(["doctor"]) == 0
    assert capsys.readouterr().out.startswith(f"Build\n  pydevsync: {pydevsync.__version__}\n")
    assert _cli.main(["doctor", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["build"]["pydevsync"] == pydevsync.__version__
