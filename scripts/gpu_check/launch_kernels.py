"""The sanitizer's program: the checks of selftest that launch every kernel, on one device."""

import sys

from pydevsync._devices import accelerators
from pydevsync._diagnostics.selftest import kernel_checks
from pydevsync._diagnostics.selftest.checks import run_checks


def main() -> int:
    devices = accelerators()
    if not devices:
        sys.exit("torch sees no GPU.")
    outcome = run_checks(list(kernel_checks(devices[0])))
    print(outcome)
    return 1 if outcome.failures else 0


if __name__ == "__main__":
    sys.exit(main())
