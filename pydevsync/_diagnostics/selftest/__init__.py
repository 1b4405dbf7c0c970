"""``pydevsync selftest``: every kernel, collective and link, against float64 on the CPU."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from pydevsync import _settings
from pydevsync._backends import CPU, backend_for
from pydevsync._backends.reference import REFERENCE
from pydevsync._devices import accelerators
from pydevsync._diagnostics.selftest import bulk, links, losses, speeds, tokens, transfers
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


def _all_checks(
    devices: Sequence[torch.device], link_rows: list[str], speed_rows: list[str]
) -> Iterator[Check]:
    """Yield every check. Those that measure add their rows to the two tables as they run."""

    def measure_link(source: torch.device, target: torch.device) -> None:
        link_rows.append(links.measure(source, target))

    for device in devices:
        yield from kernel_checks(device)
    yield from transfers.checks(devices)
    for source, target in itertools.permutations(devices, 2):
        yield Check(f"link {source} to {target}", functools.partial(measure_link, source, target))
    if len(devices) > 2:
        yield Check("times of collectives", lambda: speed_rows.extend(speeds.measure(devices[1:])))


def _describe(device: torch.device) -> str:
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return f"{device}{model}: {backend_for(device).name} kernels"


def selftest() -> int:
    """Print the report, and return the exit status: 0 if every check passed."""
    devices = [CPU, *accelerators()]
    print(f"torch {torch.__version__}, peer kernels {'on' if _settings.peer_kernels() else 'off'}")
    try:
        for device in devices:
            print(_describe(device))
    except BackendUnavailable as error:
        print(f"FAILED {error}")
        return 1

    link_rows: list[str] = []
    speed_rows: list[str] = []
    outcome = run_checks(list(_all_checks(devices, link_rows, speed_rows)))
    if link_rows:
        print("", links.HEADING, *link_rows, sep="\n")
    if speed_rows:
        print("", speeds.HEADING, *speed_rows, sep="\n")
    print(f"\n{outcome}")
    return 1 if outcome.failures else 0
