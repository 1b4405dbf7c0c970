"""The ``pydevsync`` command."""

import argparse
from collections.abc import Sequence

from pydevsync._diagnostics.selftest import selftest


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pydevsync")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("selftest", help="check every kernel and link on this machine's devices")
    parser.parse_args(arguments)
    return selftest()
