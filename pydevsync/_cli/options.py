"""Declares and checks the options of ``pydevsync run``."""

import argparse
import re
import site
from collections.abc import Sequence
from fractions import Fraction

from .._units import BYTES_PER_UNIT
from .arguments import split_arguments
from .run import FEATURES, PACKAGE_FOLDER, RunOptions

_FEATURE_HELP = {
    "align": "run operations whose operands are on different devices (default: on)",
    "data_parallel": "use pydevsync's DataParallel in place of torch's (default: on)",
    "ddp": "repair DistributedDataParallel calls that cannot work here (default: on)",
    "fast_loss": "send torch's cross-entropy to pydevsync's kernels (default: off)",
    "missing_devices": "use the CPU, or another GPU, for a device that is not here (default: on)",
    "check": "check the first call of DataParallel and of a pipeline (default: on)",
    "pipeline": "keep all GPUs of a model with a device map busy (default: off)",
    "fuse_head": "spare transformers language models their logits (default: off)",
}
_OFF_BY_DEFAULT = ("fast_loss", "pipeline", "fuse_head")
# The program may use pydevsync.DataParallel itself, so --no-check applies without repairs too.
_KEPT_WITHOUT_REPAIRS = ("check", "pipeline", "fuse_head")
_REFUSED_PYTHON_FLAGS = {
    "I": "ignores PYTHONPATH",
    "E": "ignores PYTHONPATH",
    "S": "does not import sitecustomize",
}
_MAX_GPUS = 32  # MAX_DEVICES in testing/_machine.py
_MAX_MICRO_BATCHES = 1024  # as in _pipeline/options.py
_SIZE = re.compile(r"(?P<number>[0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?P<unit>[a-z]*)")
_DEFAULT_GPU_MEMORY = 16 * 2**30
_LARGEST_SIZE = 2**50


def _parse_size(text: str) -> int:
    """Return the bytes of a size such as ``4096`` or ``1.5GiB``."""
    match = _SIZE.fullmatch(text.lower())
    if match and match["unit"] in BYTES_PER_UNIT:
        size = int(Fraction(match["number"]) * BYTES_PER_UNIT[match["unit"]])
        if 0 < size <= _LARGEST_SIZE:
            return size
    raise argparse.ArgumentTypeError(
        f"{text!r} is no size from 1 byte to 1024TiB. Write bytes, or a number with a unit, as in "
        "64MiB or 24GB."
    )


def _parse_count(text: str, largest: int) -> int:
    is_short_number = re.fullmatch("[0-9]+", text) and len(text) <= len(str(largest))
    if not is_short_number or not 1 <= int(text) <= largest:
        raise argparse.ArgumentTypeError(f"{text!r} is no number from 1 to {largest}.")
    return int(text)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    for feature in FEATURES:
        parser.add_argument(
            f"--{feature.replace('_', '-')}",
            action=argparse.BooleanOptionalAction,
            default=feature not in _OFF_BY_DEFAULT,
            help=_FEATURE_HELP[feature],
        )
    parser.add_argument(
        "--micro-batches",
        type=lambda text: _parse_count(text, largest=_MAX_MICRO_BATCHES),
        metavar="M",
        help="how many --pipeline makes of a batch (default: four for each GPU, if large enough)",
    )
    parser.add_argument(
        "--max-bytes",
        type=_parse_size,
        metavar="SIZE",
        help="refuse to move a larger tensor between devices (default: 1GiB)",
    )
    parser.add_argument(
        "--no-repairs",
        action="store_true",
        help="turn all of the above off, but for --pipeline and --fuse-head",
    )
    parser.add_argument(
        "--virtual-gpus",
        type=lambda text: _parse_count(text, largest=_MAX_GPUS),
        metavar="N",
        help="give the program cuda:0 to cuda:N-1, which compute on the CPU",
    )
    parser.add_argument(
        "--gpu-memory",
        type=_parse_size,
        metavar="SIZE",
        help="that of a virtual GPU (default: 16GiB)",
    )
    parser.add_argument(
        "--fail-fast",
        action="store_true",
        help="end the whole job when a multiprocessing child raises or is killed",
    )


def _options_with_value(parser: argparse.ArgumentParser) -> list[str]:
    names: list[str] = []
    for action in parser._actions:
        if action.nargs != 0:
            names += action.option_strings
    return names


def _check_python_flags(parser: argparse.ArgumentParser, flags: set[str]) -> None:
    """Refuse the options under which Python would run the program without us."""
    for flag, effect in _REFUSED_PYTHON_FLAGS.items():
        if flag in flags:
            parser.error(
                f"with -{flag}, Python {effect}, and that is how `run` reaches the program. "
                f"Leave -{flag} out, or call pydevsync.install() in the program."
            )
    if "s" in flags and PACKAGE_FOLDER.is_relative_to(site.getusersitepackages()):
        parser.error("with -s, Python skips the user's site-packages, where pydevsync is.")


def _check_combinations(parser: argparse.ArgumentParser, parsed: argparse.Namespace) -> None:
    """Refuse an option that the others would leave without effect."""
    if parsed.gpu_memory and not parsed.virtual_gpus:
        parser.error("--gpu-memory needs --virtual-gpus")
    if parsed.no_repairs and parsed.fast_loss:
        parser.error("--fast-loss is a part of install(), which --no-repairs skips")
    if parsed.no_repairs and parsed.max_bytes:
        parser.error("--max-bytes is a part of install(), which --no-repairs skips")
    if parsed.micro_batches and not parsed.pipeline:
        parser.error("--micro-batches needs --pipeline")


def parse_run_options(parser: argparse.ArgumentParser, words: Sequence[str]) -> RunOptions:
    """Read the words after ``pydevsync run``, and exit with a message if they cannot work."""
    # argparse cannot read Python's options, nor tell where the program's arguments start.
    arguments = split_arguments(words, _options_with_value(parser))
    parsed = parser.parse_args(arguments.for_run)
    if not arguments.is_complete:
        parser.error("name a script, or a module after -m, or code after -c")
    _check_python_flags(parser, arguments.python_flags)
    _check_combinations(parser, parsed)

    features = [feature for feature in FEATURES if getattr(parsed, feature)]
    if parsed.no_repairs:
        features = [feature for feature in features if feature in _KEPT_WITHOUT_REPAIRS]
    return RunOptions(
        python_arguments=arguments.for_python,
        features=features,
        max_bytes=parsed.max_bytes,
        micro_batches=parsed.micro_batches,
        virtual_gpus=parsed.virtual_gpus,
        gpu_memory=parsed.gpu_memory or _DEFAULT_GPU_MEMORY,
        fail_fast=parsed.fail_fast,
    )
