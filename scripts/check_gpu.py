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


def _parse_stage_names(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in stages.TIME_LIMITS:
            choices = ", ".join(stages.TIME_LIMITS)
            raise argparse.ArgumentTypeError(f"{name!r} is no stage; choose from {choices}")
    return names


def _parse_seconds(text: str) -> float:
    seconds = float(text)
    if not seconds > 0:  # this refuses a NaN too
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return seconds


def _parse_arguments() -> argparse.Namespace:
    stage_names = list(stages.TIME_LIMITS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--seconds",
        type=_parse_seconds,
        default=540,
        help="the limit of the whole run (default: %(default)s)",
    )
    parser.add_argument(
        "--stages",
        type=_parse_stage_names,
        default=stage_names,
        metavar="A,B",
        help=f"some of {','.join(stage_names)}; a missing or stale module is built regardless",
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run each stage, small, on the emulator or the CPU"
    )
    return parser.parse_args()


def check(plan: list[Stage], out: Path, seconds: float, *, rehearse: bool) -> int:
    """Run the stages, print the table, and return the exit status."""
    summary = Summary(out, [stage.name for stage in plan], rehearsal=rehearse)
    run_stages(plan, summary, seconds)
    print(report.format_table(summary))
    return 0 if summary.succeeded() else 1


def main() -> int:
    arguments = _parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        plan = stages.plan(arguments.stages, Path(scratch), rehearse=arguments.rehearse)
        return check(plan, arguments.out, arguments.seconds, rehearse=arguments.rehearse)


if __name__ == "__main__":
    sys.exit(main())
