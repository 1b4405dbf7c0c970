"""``doctor``, and the report that it returns."""

import dataclasses
import itertools
import platform
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from pydevsync import _patches, _settings
from pydevsync._backends import CPU, load_backend, loading
from pydevsync._devices import accelerators
from pydevsync._diagnostics.models import Finding, Placement, list_some, model_findings, placements
from pydevsync._errors import describe
from pydevsync._integrations import patch_table
from pydevsync._torch_private import table
from pydevsync._transport import health
from pydevsync._version import __version__

_DIRECT = "direct"
_LAYERS_SHOWN = 12


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What ``doctor`` has found. It prints as plain text.

    Attributes:
        build: Versions, and what the installation did about each native module.
        kernels: For each device, the back end that serves it.
        peers: For each ordered pair of accelerators, the route of a copy.
        model: For each device, the model's layers and bytes there.
        findings: What is wrong, or could be better.
    """

    build: dict[str, str]
    kernels: dict[str, str]
    peers: dict[str, str]
    model: dict[str, Placement]
    findings: list[Finding]

    def _peer_rows(self) -> dict[str, str]:
        """Return a count of the direct pairs, and the route of each other one."""
        if not self.peers:
            return {}
        indirect = {pair: route for pair, route in self.peers.items() if route != _DIRECT}
        direct_count = len(self.peers) - len(indirect)
        return {_DIRECT: f"{direct_count} of {len(self.peers)} pairs", **indirect}

    def _model_rows(self) -> dict[str, str]:
        rows = {}
        for device, placement in self.model.items():
            layers = list_some(placement.layers, limit=_LAYERS_SHOWN)
            rows[device] = f"{placement.bytes:,} bytes in {layers}"
        return rows

    def __repr__(self) -> str:
        sections = {
            "Build": self.build,
            "Kernels": self.kernels,
            "Peers": self._peer_rows(),
            "Model": self._model_rows(),
        }
        lines = []
        for title, rows in sections.items():
            if rows:
                lines.append(title)
                lines += [f"  {key}: {text}" for key, text in rows.items()]
        lines.append("Findings" if self.findings else "No findings")
        for finding in self.findings:
            lines += [f"  {finding.code}: {finding.cause}", f"    Fix: {finding.fix}"]
        return "\n".join(map(_escape, lines))


def _escape(line: str) -> str:
    """Return a printable line. A layer's name is the user's, and must not steer the terminal."""
    if line.isprintable():
        return line
    return repr(line)[1:-1]  # without the quotes


def _describe_build() -> dict[str, str]:
    return {
        "pydevsync": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cpu kernels": loading.build_report("cpu"),
        "cuda kernels": loading.build_report("cuda"),
    }


def _load_backends(devices: Sequence[torch.device]) -> tuple[dict[str, str], list[Finding]]:
    """Return the name of each device's back end, and a finding for each that has no native one."""
    names = {}
    findings = []
    for device in devices:
        try:
            names[str(device)] = load_backend(device).name
        except loading.KernelsUnavailable as error:
            names[str(device)] = "reference"
            cause = f"The native kernels cannot run on {device}: {error.reason}."
            findings.append(Finding("backend-unavailable", cause, error.fix))
    return names, findings


def _probe_peers(devices: Sequence[torch.device]) -> dict[str, str]:
    """Return the route of a copy for each ordered pair of devices."""
    routes = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pydevsync: ")  # the report says it
        for source, target in itertools.permutations(devices, 2):
            fault = health.fault_of(source, target)
            routes[f"{source} to {target}"] = f"through the host: {fault}" if fault else _DIRECT
    return routes


def _peer_findings(routes: dict[str, str]) -> Iterator[Finding]:
    bad_pairs = [pair for pair, route in routes.items() if route != _DIRECT]
    # With PYDEVSYNC_P2P=0 no pair is direct, and that is no fault.
    if _settings.p2p() and bad_pairs:
        yield Finding(
            "bad-peer-link",
            f"Direct copies fail from {list_some(bad_pairs)}. pydevsync avoids them; torch does "
            "not.",
            "Turn off the IOMMU or PCIe ACS in the firmware, or update the driver.",
        )


def _compatibility_findings() -> Iterator[Finding]:
    """Yield what we expect of torch and of other libraries, and their installed versions lack."""
    for entry in table.incomplete_entries():
        yield Finding("missing-torch-name", table.describe_missing(entry), table.ADVICE)
    for patch in _patches.missing_targets(patch_table.PATCHES):
        yield Finding("missing-patch-target", patch.describe_missing(), _patches.ADVICE)


def doctor(model: nn.Module | None = None) -> Report:
    """Report on the build, the devices, the links between them and, if given, a model.

    It probes every pair of accelerators, and so initialises them all. Each of ``.findings`` has a
    ``code``, a ``cause`` and a ``fix``.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"doctor: model is {describe(model)}, but must be a torch.nn.Module.")
    build = _describe_build()
    devices = accelerators()
    kernels, findings = _load_backends([CPU, *devices])
    # A probe needs the kernels, and in strict mode would raise for those that did not load.
    would_raise = bool(findings) and _settings.strict()
    peers = {} if would_raise else _probe_peers(devices)
    findings += _peer_findings(peers)
    findings += _compatibility_findings()
    model_placements = {}
    if model is not None:
        findings += model_findings(model, devices)
        model_placements = placements(model)
    return Report(build, kernels, peers, model=model_placements, findings=findings)
