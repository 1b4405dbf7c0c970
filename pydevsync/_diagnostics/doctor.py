"""``doctor``."""

import dataclasses
import itertools
import platform
import warnings

import torch
from torch import nn

from pydevsync import _patches, _settings
from pydevsync._backends import CPU, load_backend, loading
from pydevsync._devices import accelerators
from pydevsync._diagnostics.models import Finding, Placement, model_findings, placements, some_of
from pydevsync._errors import describe
from pydevsync._integrations import patch_table
from pydevsync._torch_private import table
from pydevsync._transport import health
from pydevsync._version import __version__


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Prints as plain text.

    Attributes:
        build: Versions, and what the installation did about each native module.
        kernels: For each device, the back end that serves it.
        peers: For each ordered pair of accelerators, the route of a copy.
        model: For each device, the model's layers and bytes there.
    """

    build: dict[str, str]
    kernels: dict[str, str]
    peers: dict[str, str]
    model: dict[str, Placement]
    findings: list[Finding]

    def __repr__(self) -> str:
        direct = sum(route == "direct" for route in self.peers.values())
        routes = {pair: route for pair, route in self.peers.items() if route != "direct"}
        model = {d: f"{p.bytes:,} bytes in {some_of(p.layers, 12)}" for d, p in self.model.items()}
        sections = {
            "Build": self.build,
            "Kernels": self.kernels,
            "Peers": {"direct": f"{direct} of {len(self.peers)} pairs", **routes}
            if self.peers
            else {},
            "Model": model,
        }
        lines = []
        for title, rows in sections.items():
            lines += [title, *(f"  {key}: {text}" for key, text in rows.items())] if rows else []
        lines.append("Findings" if self.findings else "No findings")
        for finding in self.findings:
            lines += [f"  {finding.code}: {finding.cause}", f"    Fix: {finding.fix}"]
        # A layer's name is the user's text, and must not steer the terminal.
        return "\n".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)


def doctor(model: nn.Module | None = None) -> Report:
    """Report on the build, the devices, the links between them and, if given, a model.

    It probes every pair of accelerators, and so initialises them all. Each of ``.findings`` has a
    ``code``, a ``cause`` and a ``fix``.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"doctor: model is {describe(model)}, but must be a torch.nn.Module.")
    build = {
        "pydevsync": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    build |= {f"{kind} kernels": loading.build_report(kind) for kind in ("cpu", "cuda")}
    devices, kernels, peers, findings = accelerators(), {}, {}, []
    for device in (CPU, *devices):
        try:
            kernels[str(device)] = load_backend(device).name
        except loading.KernelsUnavailable as error:
            kernels[str(device)] = "reference"
            cause = f"The native kernels cannot run on {device}: {error.reason}."
            findings.append(Finding("backend-unavailable", cause, error.fix))
    usable = not (findings and _settings.strict())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pydevsync: ")
        for source, target in itertools.permutations(devices, 2) if usable else ():
            fault = health.fault_of(source, target)
            peers[f"{source} to {target}"] = f"through the host: {fault}" if fault else "direct"
    if _settings.p2p() and (bad := [pair for pair, route in peers.items() if route != "direct"]):
        findings.append(
            Finding(
                "bad-peer-link",
                f"Direct copies fail from {some_of(bad)}. pydevsync avoids them; torch does not.",
                "Turn off the IOMMU or PCIe ACS in the firmware, or update the driver.",
            )
        )
    for entry in table.incomplete_entries():
        findings.append(Finding("missing-torch-name", table.describe_missing(entry), table.ADVICE))
    for patch in _patches.missing_targets(patch_table.PATCHES):
        findings.append(Finding("missing-patch-target", patch.describe_missing(), _patches.ADVICE))
    if model is not None:
        findings += model_findings(model, devices)
    return Report(build, kernels, peers, {} if model is None else placements(model), findings)
