"""``pydevsync selftest``: every kernel, collective and link, against float64 on the CPU.

``losses.py``, ``tokens.py`` and ``bulk.py`` check the kernels on one device, ``transfers.py`` what
spans the devices of this process, and ``ranks.py`` what spans processes. ``links.py`` and
``speeds.py`` measure the two tables at the end of the report.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from pydevsync import _settings
from pydevsync._backends import CPU, backend_for
from pydevsync._backends.reference import REFERENCE
from pydevsync._devices import accelerators
from pydevsync._diagnostics.selftest import bulk, links, losses, ranks, speeds, tokens, transfers
from pydevsync._diagnostics.selftest.checks import Check, run_checks
from pydevsync._errors import BackendUnavailable


def _check_kernels_loaded(device: torch.device) -> None:
    if backend_for(device) is REFERENCE and _settings.kernels() != "reference":
        raise AssertionError(
            "the CUDA kernels did not load, so only plain torch was tested. `pydevsync doctor` "
            "says why. To test plain torch on purpose, set PYDEVSYNC_KERNELS=reference."
        )


def kernel_checks(device: torch.device) -> Iterator[Check]:
    """Yield small checks that between them launch every kernel on ``device``."""
    if device.type == "cuda":
        yield Check(f"kernels, {device}", functools.partial(_check_kernels_loaded, device))
    yield from losses.checks(device)
    yield from tokens.checks(device)
    yield from bulk.checks(device)


class _Measurements:
    """The tables of links and of collectives. Each measurement is a check, since it may fail."""

    def __init__(self, accelerators: Sequence[torch.device]) -> None:
        self._accelerators = accelerators
        self._link_rows: list[str] = []
        self._speed_rows: list[str] = []

    def _measure_link(self, source: torch.device, target: torch.device) -> None:
        self._link_rows.append(links.measure(source, target))

    def _measure_collectives(self) -> None:
        self._speed_rows.extend(speeds.measure(self._accelerators))

    def checks(self) -> Iterator[Check]:
        for source, target in itertools.permutations([CPU, *self._accelerators], 2):
            run = functools.partial(self._measure_link, source, target)
            yield Check(f"link {source} to {target}", run)
        if len(self._accelerators) > 1:
            yield Check("times of collectives", self._measure_collectives)

    def print_tables(self) -> None:
        if self._link_rows:
            print("", links.HEADING, *self._link_rows, sep="\n")
        if self._speed_rows:
            print("", speeds.HEADING, *self._speed_rows, sep="\n")


def _describe(device: torch.device) -> str:
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return f"{device}{model}: {backend_for(device).name} kernels"


def selftest() -> int:
    """Print the report, and return the exit status: 0 if every check passed."""
    all_accelerators = accelerators()
    devices = [CPU, *all_accelerators]
    print(f"torch {torch.__version__}, peer kernels {'on' if _settings.peer_kernels() else 'off'}")
    try:
        for device in devices:
            print(_describe(device))
    except BackendUnavailable as error:
        print(f"FAILED {error}")
        return 1

    measurements = _Measurements(all_accelerators)
    checks: list[Check] = []
    for device in devices:
        checks += kernel_checks(device)
    checks += transfers.checks(all_accelerators)
    checks += ranks.checks(all_accelerators)
    checks += measurements.checks()
    outcome = run_checks(checks)
    measurements.print_tables()
    print(f"\n{outcome}")
    return 1 if outcome.failures else 0
