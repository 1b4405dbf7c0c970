"""Builds, tests, sanitizes and measures pydevsync on a machine with a GPU and no network.

DIR gets summary.json and a log for each stage, and keeps what there is if the run is cut off.
The exit status is 0 only if every chosen stage passed, or in a rehearsal if none failed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from gpu_check import report, stages
from gpu_check.runner import Stage, run_stages
from gpu_check.summary import Summary


def _stage_names(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in stages.LIMITS:
            choices = ", ".join(stages.LIMITS)
            raise argparse.ArgumentTypeError(f"{name!r} is no stage; choose from {choices}")
    return names


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return float(text)


def check(plan: list[Stage], out: Path, seconds: float, rehearse: bool) -> int:
    """Run the stages, print the table, and return the exit status."""
    summary = Summary(out, [stage.name for stage in plan], rehearsal=rehearse)
    run_stages(plan, summary, seconds)
    print(report.table(summary))
    return 0 if summary.succeeded() else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR")
    add("--seconds", type=_seconds, default=540, help="the limit of the whole run (default: 540)")
    add(
        "--stages",
        type=_stage_names,
        default=list(stages.LIMITS),
        metavar="A,B",
        help=f"some of {','.join(stages.LIMITS)}; a missing or stale module is built regardless",
    )
    add("--rehearse", action="store_true", help="run each stage, small, on the emulator or the CPU")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        plan = stages.plan(arguments.stages, Path(scratch), rehearse=arguments.rehearse)
        return check(plan, arguments.out, arguments.seconds, arguments.rehearse)


if __name__ == "__main__":
    sys.exit(main())
