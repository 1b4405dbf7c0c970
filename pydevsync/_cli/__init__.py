"""The ``pydevsync`` command."""

import argparse
import dataclasses
import json
import re
from collections.abc import Sequence
from fractions import Fraction

from pydevsync._cli.run import REPAIRS, run
from pydevsync._diagnostics.doctor import doctor
from pydevsync._diagnostics.selftest import selftest
from pydevsync.testing._machine import MAX_DEVICES

_REPAIR_HELP = {
    "align": "run operations whose operands are on different devices (default: on)",
    "data_parallel": "use pydevsync's DataParallel in place of torch's (default: on)",
    "ddp": "repair DistributedDataParallel calls that cannot work here (default: on)",
    "fast_loss": "send torch's cross-entropy to pydevsync's kernels (default: off)",
    "missing_devices": "use the CPU, or another GPU, for a device that is not here (default: on)",
}
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_DEFAULT_GPU_MEMORY = 16 * 2**30
_LARGEST_SIZE = 2**50


def _size(text: str) -> int:
    """Return the bytes of a size such as ``4096`` or ``1.5GiB``."""
    parts = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?([a-z]*)", text.lower())
    if parts and parts[2] in _UNITS:
        size = int(Fraction(parts[1]) * _UNITS[parts[2]])
        if 0 < size <= _LARGEST_SIZE:
            return size
    raise argparse.ArgumentTypeError(
        f"{text!r} is no size from 1 byte to 1024TiB. Write bytes, or a number with a unit, as in "
        "64MiB or 24GB."
    )


def _gpu_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,2}", text) or not 1 <= int(text) <= MAX_DEVICES:
        raise argparse.ArgumentTypeError(f"{text!r} is no number from 1 to {MAX_DEVICES}.")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pydevsync")
    commands = parser.add_subparsers(dest="command", required=True)
    runner = commands.add_parser(
        "run",
        help="run a Python program, unedited, across devices",
        usage="pydevsync run [options] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    for repair in REPAIRS:
        runner.add_argument(
            f"--{repair.replace('_', '-')}",
            action=argparse.BooleanOptionalAction,
            default=repair != "fast_loss",
            help=_REPAIR_HELP[repair],
        )
    runner.add_argument(
        "--no-repairs", action="store_true", help="skip install(), and with it all of the above"
    )
    runner.add_argument(
        "--virtual-gpus",
        type=_gpu_count,
        metavar="N",
        help="give the program cuda:0 to cuda:N-1, which compute on the CPU",
    )
    runner.add_argument(
        "--gpu-memory", type=_size, metavar="SIZE", help="that of a virtual GPU (default: 16GiB)"
    )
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
    if chosen.gpu_memory and not chosen.virtual_gpus:
        runner.error("--gpu-memory needs --virtual-gpus")
    if chosen.no_repairs and chosen.fast_loss:
        runner.error("--fast-loss is a part of install(), which --no-repairs skips")
    run(
        command=["-m"] * chosen.module + chosen.program,
        features=[] if chosen.no_repairs else [name for name in REPAIRS if getattr(chosen, name)],
        virtual_gpus=chosen.virtual_gpus,
        gpu_memory=chosen.gpu_memory or _DEFAULT_GPU_MEMORY,
    )
