"""What a check is, and how a list of them is run."""

import dataclasses
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch


class Check(NamedTuple):
    """A function that raises if a result is wrong, and its name in the report."""

    name: str
    run: Callable[[], None]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How many checks ran, and a line for each that failed. It prints as the report's end."""

    count: int
    failures: list[str]

    def __str__(self) -> str:
        passed = self.count - len(self.failures)
        return "\n".join([*self.failures, f"{passed} of {self.count} checks passed"])


def run_checks(checks: Sequence[Check]) -> Outcome:
    """Run every check, naming each on stderr first so that a hang shows where it is.

    This turns TF32 off for the process, since its error is larger than the checks allow.
    """
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    failures = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pydevsync: copies from")  # the table of links says it
        for number, check in enumerate(checks, 1):
            print(f"\r{number}/{len(checks)} {check.name:60}", end="", file=sys.stderr, flush=True)
            try:
                check.run()
            except Exception as error:
                failures.append(f"FAILED {check.name}: {error}")
    print(file=sys.stderr)
    return Outcome(len(checks), failures)
