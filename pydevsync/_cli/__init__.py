"""The ``pydevsync`` command."""

import argparse
import dataclasses
import json
from collections.abc import Sequence

from pydevsync._cli.run import FEATURES, run
from pydevsync._diagnostics.doctor import doctor
from pydevsync._diagnostics.selftest import selftest

_FEATURE_HELP = (
    "run operations whose operands are on different devices (default: on)",
    "use pydevsync's DataParallel in place of torch's (default: on)",
    "repair DistributedDataParallel calls that cannot work here (default: on)",
    "send torch's cross-entropy to pydevsync's kernels (default: off)",
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pydevsync")
    commands = parser.add_subparsers(dest="command", required=True)
    runner = commands.add_parser(
        "run",
        help="run a Python program, unedited, across devices",
        usage="pydevsync run [options] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    for feature, text in zip(FEATURES, _FEATURE_HELP, strict=True):
        flag, default = f"--{feature.replace('_', '-')}", feature != "fast_loss"
        runner.add_argument(flag, action=argparse.BooleanOptionalAction, default=default, help=text)
    runner.add_argument("-m", dest="module", action="store_true", help="the program is a module")
    runner.add_argument("program", nargs=argparse.REMAINDER, help="and its arguments")
    reporter = commands.add_parser("doctor", help="report on the installation and the devices")
    reporter.add_argument("--json", action="store_true")
    commands.add_parser("selftest", help="check every kernel and link on this machine's devices")
    chosen = parser.parse_args(arguments)

    if chosen.command == "selftest":
        return selftest()
    if chosen.command == "doctor":
        report = doctor()
        print(json.dumps(dataclasses.asdict(report), indent=1) if chosen.json else report)
        return 0
    if not chosen.program:
        runner.error("name a script, or a module after -m")
    run(
        ["-m"] * chosen.module + chosen.program,
        [name for name in FEATURES if getattr(chosen, name)],
    )
