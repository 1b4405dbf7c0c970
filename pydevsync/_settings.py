"""Every environment variable that the installed package reads. docs/settings.md explains them."""

import os

RUN_FEATURES = "PYDEVSYNC_RUN"
RUN_MAX_BYTES = "PYDEVSYNC_RUN_MAX_BYTES"
RUN_MICRO_BATCHES = "PYDEVSYNC_RUN_MICRO_BATCHES"
VIRTUAL_GPUS = "PYDEVSYNC_VIRTUAL_GPUS"  # _cli/startup/sitecustomize.py reads it too
JOB_MARK = "PYDEVSYNC_JOB"
FAIL_FAST = "PYDEVSYNC_FAIL_FAST"
RANK_MARK = "PYDEVSYNC_RANK"
KERNEL_CHOICES = ("auto", "reference", "portable", "avx2", "avx512", "neon")
_DEFAULT_RECYCLE_BYTES = 2 << 30


def _choice(name: str, choices: tuple[str, ...], default: str) -> str:
    value = os.environ.get(name) or default
    if value not in choices:
        raise ValueError(
            f"pydevsync: {name} is {value!r}, but must be one of {', '.join(choices)}."
        )
    return value


def strict() -> bool:
    """Return whether falling back from native kernels is an error."""
    return _choice("PYDEVSYNC_STRICT", ("0", "1"), "0") == "1"


def kernels() -> str:
    """Return the CPU instruction set to use, or ``"reference"`` for plain torch on every device."""
    return _choice("PYDEVSYNC_KERNELS", KERNEL_CHOICES, "auto")


def p2p() -> bool:
    """Return whether one accelerator may copy straight to another."""
    return _choice("PYDEVSYNC_P2P", ("0", "1"), "1") == "1"


def peer_kernels() -> bool:
    """Return whether a kernel may touch the memory of another GPU."""
    return _choice("PYDEVSYNC_PEER_KERNELS", ("0", "1"), "0") == "1"


def check_ranks() -> bool:
    """Return whether ranks compare their calls even where none needs to know the others' shapes."""
    return _choice("PYDEVSYNC_CHECK_RANKS", ("0", "1"), "1") == "1"


def recycle_bytes() -> int:
    """Return the most CPU memory that the losses keep for their next call."""
    value = os.environ.get("PYDEVSYNC_RECYCLE_BYTES") or str(_DEFAULT_RECYCLE_BYTES)
    if not value.isdecimal():
        raise ValueError(
            f"pydevsync: PYDEVSYNC_RECYCLE_BYTES is {value!r}, but must be a whole number of "
            "bytes, or 0 to keep none."
        )
    return int(value)


def run_features() -> list[str]:
    """Return the options of ``install`` that ``pydevsync run`` has turned on for its children."""
    return os.environ.get(RUN_FEATURES, "").split(",")


def run_micro_batches() -> int | None:
    """Return the count that was given to ``pydevsync run --micro-batches``."""
    value = os.environ.get(RUN_MICRO_BATCHES, "")
    return int(value) if value.isdecimal() else None


def run_max_bytes() -> int | None:
    """Return the size that was given to ``pydevsync run --max-bytes``."""
    value = os.environ.get(RUN_MAX_BYTES, "")
    return int(value) if value.isdecimal() else None


def job_mark() -> str | None:
    """Return the path by which ``pydevsync run`` knows the processes and files of its job."""
    return os.environ.get(JOB_MARK) or None


def fail_fast_root() -> int | None:
    """Return the pid of the program that ``pydevsync run --fail-fast`` has started."""
    value = os.environ.get(FAIL_FAST, "")
    return int(value) if value.isdecimal() else None


def virtual_gpus() -> tuple[int, int] | None:
    """Return how many virtual GPUs ``pydevsync run`` has asked for, and the bytes of each."""
    value = os.environ.get(VIRTUAL_GPUS)
    if not value:
        return None
    count, memory = value.split(",")
    return int(count), int(memory)
