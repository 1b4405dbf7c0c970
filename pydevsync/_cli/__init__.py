"""The ``pydevsync`` command.

``doctor`` and ``selftest`` only print what ``_diagnostics`` finds. ``run`` takes these steps:

1. ``arguments.py`` finds its options among the words, and ``options.py`` checks them.
2. ``run.py`` puts the options into the environment, and replaces this process with Python.
3. Python runs ``startup/sitecustomize.py``, in the program and in each of its children.
4. Once such a process has imported torch, ``program.py`` installs the repairs.
5. At its exit, ``report.py`` lists what was repaired.

The entry point loads this package under another name, so that ``run`` and ``--version`` start
without torch. A relative import keeps to that name. An absolute one imports pydevsync, and with it
torch.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence

from .._version import __version__
from . import options, run


def _print_doctor_report(*, as_json: bool) -> None:
    from pydevsync._diagnostics.doctor import doctor

    report = doctor()
    if as_json:
        print(json.dumps(dataclasses.asdict(report), indent=1))
    else:
        print(report)


def _run_selftest() -> int:
    from pydevsync._diagnostics.selftest import selftest

    return selftest()


def main(arguments: Sequence[str] | None = None) -> int:
    """Carry out a command line, by default this process's, and return the exit status."""
    parser = argparse.ArgumentParser(prog="pydevsync")
    parser.add_argument("--version", action="version", version=f"pydevsync {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run_parser = commands.add_parser(
        "run",
        help="run a Python program, unedited, across devices",
        usage="pydevsync run [options] (script.py | -m module | -c code) [args ...]",
        epilog="Python's own options, such as -u, -O, -W and -X, may be mixed with these.",
        allow_abbrev=False,
    )
    options.add_run_options(run_parser)
    doctor_parser = commands.add_parser("doctor", help="report on the installation and the devices")
    doctor_parser.add_argument("--json", action="store_true")
    commands.add_parser("selftest", help="check every kernel and link on this machine's devices")

    words = list(sys.argv[1:] if arguments is None else arguments)
    if words and words[0] == "--":
        del words[0]
    if words and words[0] == "run":
        run.exec_python(options.parse_run_options(run_parser, words[1:]))

    parsed = parser.parse_args(words)
    if parsed.command == "selftest":
        return _run_selftest()
    _print_doctor_report(as_json=parsed.json)
    return 0
