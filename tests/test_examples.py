"""The examples and the benchmarks run as a user runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(script, *arguments):
    command = [sys.executable, ROOT / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_main_job():
    output = run("examples/finetune_split.py", "--steps", "3")
    assert "Expected all tensors to be on the same device" in output
    steps = re.findall(r"^ +\d +(\d\.\d+) +(\d\.\d+)$", output, re.MULTILINE)
    ours, theirs = ([float(step[column]) for step in steps] for column in (0, 1))
    assert ours[0] > ours[1] > ours[2] and abs(ours[2] - theirs[2]) < 1e-3
    assert re.search(r"with its (avx512|avx2|portable|cuda) kernel", output)


def test_the_quick_benchmarks(tmp_path):
    families = re.findall(
        r"^## (\w+)$", run("benchmarks/run.py", "--quick", "--out", tmp_path), re.M
    )
    assert len(set(families)) == 8
    for family in families:
        cases = json.loads((tmp_path / f"{family}.json").read_text())["cases"]
        assert cases and all(case["contenders"]["pydevsync"]["seconds"] > 0 for case in cases)
        assert "<svg" in (tmp_path / f"{family}.svg").read_text()


def test_the_custom_loop():
    assert "has the weights of the one-device run" in run("examples/custom_loop.py")


def test_the_custom_loop_across_processes():
    assert "has the weights of the one-process run" in run("examples/custom_loop_distributed.py")
