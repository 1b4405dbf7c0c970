"""The ``pydevsync`` command.

Its entry point loads this package under another name, so that ``run`` starts without torch. A
relative import keeps to that name. An absolute one imports pydevsync, and with it torch.
"""

import argparse
import dataclasses
import json
import re
import site
import sys
from collections.abc import Sequence
from fractions import Fraction
from typing import NoReturn

from .arguments import split_arguments
from .run import PACKAGE_FOLDER, REPAIRS, run

_REPAIR_HELP = {
    "align": "run operations whose operands are on different devices (default: on)",
    "data_parallel": "use pydevsync's DataParallel in place of torch's (default: on)",
    "ddp": "repair DistributedDataParallel calls that cannot work here (default: on)",
    "fast_loss": "send torch's cross-entropy to pydevsync's kernels (default: off)",
    "missing_devices": "use the CPU, or another GPU, for a device that is not here (default: on)",
    "check": "check the first call of DataParallel and of a pipeline (default: on)",
    "pipeline": "keep all GPUs of a model with a device map busy (default: off)",
    "fuse_head": "spare transformers language models their logits (default: off)",
}
_REFUSED_FLAGS = {
    "I": "ignores PYTHONPATH",
    "E": "ignores PYTHONPATH",
    "S": "does not import sitecustomize",
}
_MAX_GPUS = 32  # MAX_DEVICES in testing/_machine.py
_MAX_MICRO_BATCHES = 1024  # as in _pipeline/options.py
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


def _micro_batch_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,4}", text) or not 1 <= int(text) <= _MAX_MICRO_BATCHES:
        raise argparse.ArgumentTypeError(f"{text!r} is no number from 1 to {_MAX_MICRO_BATCHES}.")
    return int(text)


def _gpu_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,2}", text) or not 1 <= int(text) <= _MAX_GPUS:
        raise argparse.ArgumentTypeError(f"{text!r} is no number from 1 to {_MAX_GPUS}.")
    return int(text)


def _add_run_options(runner: argparse.ArgumentParser) -> None:
    for repair in REPAIRS:
        runner.add_argument(
            f"--{repair.replace('_', '-')}",
            action=argparse.BooleanOptionalAction,
            default=repair not in ("fast_loss", "pipeline", "fuse_head"),
            help=_REPAIR_HELP[repair],
        )
    runner.add_argument(
        "--micro-batches",
        type=_micro_batch_count,
        metavar="M",
        help="how many --pipeline makes of a batch (default: four for each GPU, if large enough)",
    )
    runner.add_argument(
        "--max-bytes",
        type=_size,
        metavar="SIZE",
        help="refuse to move a larger tensor between devices (default: 1GiB)",
    )
    runner.add_argument(
        "--no-repairs",
        action="store_true",
        help="turn all of the above off, but for --pipeline and --fuse-head",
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
    runner.add_argument(
        "--fail-fast",
        action="store_true",
        help="end the whole job when a multiprocessing child raises or is killed",
    )


def _check_python_flags(runner: argparse.ArgumentParser, flags: set[str]) -> None:
    """Refuse the options under which Python would run the program without us."""
    for flag, effect in _REFUSED_FLAGS.items():
        if flag in flags:
            runner.error(
                f"with -{flag}, Python {effect}, and that is how `run` reaches the program. "
                f"Leave -{flag} out, or call pydevsync.install() in the program."
            )
    if "s" in flags and PACKAGE_FOLDER.is_relative_to(site.getusersitepackages()):
        runner.error("with -s, Python skips the user's site-packages, where pydevsync is.")


def _run(runner: argparse.ArgumentParser, words: Sequence[str]) -> NoReturn:
    # argparse cannot read Python's options, nor tell where the program's arguments start.
    with_value = [
        name for action in runner._actions if action.nargs != 0 for name in action.option_strings
    ]
    arguments = split_arguments(words, with_value)
    chosen = runner.parse_args(arguments.own)
    if not arguments.is_complete:
        runner.error("name a script, or a module after -m, or code after -c")
    _check_python_flags(runner, arguments.flags)
    if chosen.gpu_memory and not chosen.virtual_gpus:
        runner.error("--gpu-memory needs --virtual-gpus")
    if chosen.no_repairs and chosen.fast_loss:
        runner.error("--fast-loss is a part of install(), which --no-repairs skips")
    if chosen.no_repairs and chosen.max_bytes:
        runner.error("--max-bytes is a part of install(), which --no-repairs skips")
    if chosen.micro_batches and not chosen.pipeline:
        runner.error("--micro-batches needs --pipeline")
    features = [name for name in REPAIRS if getattr(chosen, name)]
    if chosen.no_repairs:
        # The program may use pydevsync.DataParallel itself, so --no-check still applies.
        features = [name for name in features if name in ("check", "pipeline", "fuse_head")]
    run(
        arguments.python,
        features=features,
        max_bytes=chosen.max_bytes,
        micro_batches=chosen.micro_batches,
        virtual_gpus=chosen.virtual_gpus,
        gpu_memory=chosen.gpu_memory or _DEFAULT_GPU_MEMORY,
        fail_fast=chosen.fail_fast,
    )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pydevsync")
    commands = parser.add_subparsers(dest="command", required=True)
    runner = commands.add_parser(
        "run",
        help="run a Python program, unedited, across devices",
        usage="pydevsync run [options] (script.py | -m module | -c code) [args ...]",
        epilog="Python's own options, such as -u, -O, -W and -X, may be mixed with these.",
        allow_abbrev=False,
    )
    _add_run_options(runner)
    reporter = commands.add_parser("doctor", help="report on the installation and the devices")
    reporter.add_argument("--json", action="store_true")
    commands.add_parser("selftest", help="check every kernel and link on this machine's devices")

    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["--"]:
        del words[0]
    if words[:1] == ["run"]:
        _run(runner, words[1:])
    chosen = parser.parse_args(words)

    from pydevsync._diagnostics.doctor import doctor
    from pydevsync._diagnostics.selftest import selftest

    if chosen.command == "selftest":
        return selftest()
    report = doctor()
    print(json.dumps(dataclasses.asdict(report), indent=1) if chosen.json else report)
    return 0
