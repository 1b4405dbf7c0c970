"""Runs the benchmarks on this machine. docs/benchmarks.md explains the method."""

import argparse
import dataclasses
import importlib
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import machine
import report
import torch
from case import HEADLINE, VARIANTS, Case, Config, LazyCase, Result
from families import has_virtual_gpus, missing
from harness import measure, reason_of
from records import Records

from pydevsync._devices import resolve_device
from pydevsync.testing import enable_virtual_devices

FAMILIES = (
    "loss",
    "sharded_loss",
    "fused_head",
    "post_training",
    "migration",
    "collectives",
    "links",
    "data_parallel",
    "pipeline",
    "device_maps",
    "auto_align",
    "missing_devices",
    "distributed",
    "virtual_gpus",
)

# A family's module has a generator of cases for each kind of process that it needs. Huge pages
# must be asked for before torch starts, and virtual devices cannot share a process with GPUs.
PROCESSES = {
    "cases": {},
    "huge_page_cases": {"THP_MEM_ALLOC_ENABLE": "1"},
    "cpu_only_cases": {"CUDA_VISIBLE_DEVICES": ""},
    "virtual_cases": {"CUDA_VISIBLE_DEVICES": ""},
    "eight_device_cases": {"CUDA_VISIBLE_DEVICES": ""},
    "virtual_gpu_cases": {"CUDA_VISIBLE_DEVICES": "0"},
}
VIRTUAL_DEVICES = {"virtual_cases": 4, "eight_device_cases": 8}
ON_A_VIRTUAL_GPU = ["-m", "pydevsync", "run", "--virtual-gpus", "1", "--no-repairs"]
_OPTIONS_THAT_LEAVE_OUT_CASES = ("quick", "case", "group", "no_compile", "no_virtual")


def family_module(family: str) -> ModuleType:
    return importlib.import_module(f"families.{family}")


def _failure(name: str, error: Exception) -> Result:
    traceback.print_exception(error)
    return {"case": name, "failed": reason_of(error), "contenders": {}}


def _result_of(case: Case | LazyCase, name: str, config: Config) -> Result:
    try:
        built = case.build() if isinstance(case, LazyCase) else case
        return measure(built, config) | {"case": name}
    except Exception as error:
        return _failure(name, error)


def _results(kind: str, family: str, config: Config) -> Iterator[Result]:
    """Measure the selected cases of one family. One that raises is reported as failed."""
    suffix = " (virtual devices: host time only)" if kind in VIRTUAL_DEVICES else ""
    torch.manual_seed(0)
    try:
        for case in getattr(family_module(family), kind)(config):
            if isinstance(case, dict):  # selected and measured already, in other processes
                yield case
                continue
            name = case.name + suffix
            if config.selects(name, case.group if isinstance(case, LazyCase) else None):
                print(f"{family}: {name}", file=sys.stderr, flush=True)
                yield _result_of(case, name, config)
            del case  # its tensors, before the next case makes its own
    except Exception as error:
        yield _failure(f"the rest of {family}.{kind}", error)


def run_here(kind: str, families: list[str], config: Config, records: Records) -> None:
    """Run the families' cases of one kind in this process."""
    if kind in VIRTUAL_DEVICES:
        devices = enable_virtual_devices(VIRTUAL_DEVICES[kind])
        config = dataclasses.replace(config, device=devices[0])
    for family in families:
        for result in _results(kind, family, config):
            records.add(family, result)


def run_apart(kind: str, families: list[str], config: Config, records: Records) -> None:
    """Run the families' cases of one kind in a new process, which suits that kind."""
    command = [sys.executable]
    if kind == "virtual_gpu_cases":
        command += ON_A_VIRTUAL_GPU
    command += [__file__, f"--process={kind}", "--device=cpu"]
    command += [f"--out={records.folder}", f"--seconds={config.seconds}"]
    command += [f"--only={family}" for family in families]
    command += [f"--case={pattern}" for pattern in config.patterns]
    if config.group:
        command.append(f"--group={config.group}")
    if config.quick:
        command.append("--quick")
    if not config.compile:
        command.append("--no-compile")
    try:
        subprocess.run(command, env=os.environ | PROCESSES[kind], check=True)
    except subprocess.CalledProcessError as error:
        records.add(families[-1], _failure(f"the process for {kind}", error))


def _is_wanted(kind: str, config: Config, *, with_virtual_devices: bool) -> bool:
    """Return whether a run with these options has a process of this kind."""
    if kind == "huge_page_cases":
        return config.device.type == "cpu" and not config.quick and config.group is None
    if kind == "virtual_gpu_cases":
        return with_virtual_devices and has_virtual_gpus()
    if kind in VIRTUAL_DEVICES:
        return with_virtual_devices
    return True


def run_all(
    families: list[str], config: Config, records: Records, *, with_virtual_devices: bool = True
) -> None:
    """Run the families' cases of every kind. The families share each kind's process."""
    for kind in PROCESSES:
        having_cases = [family for family in families if hasattr(family_module(family), kind)]
        if not having_cases or not _is_wanted(
            kind, config, with_virtual_devices=with_virtual_devices
        ):
            continue
        if kind == "cases":
            run_here(kind, having_cases, config, records)
        else:
            run_apart(kind, having_cases, config, records)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="small sizes, no torch.compile")
    add("--out", type=Path, default=Path("benchmark-results"), metavar="DIR")
    add("--only", action="append", choices=FAMILIES, help="may be repeated")
    add("--case", action="append", metavar="TEXT", help="part of a case's name; may be repeated")
    add("--group", action="append", choices=(HEADLINE, VARIANTS), help="may be repeated")
    add("--seconds", type=float, help="for the timing of each case (default: 4, or 0.15 if quick)")
    add("--no-compile", action="store_true", help="leave out torch.compile")
    add("--no-virtual", action="store_true", help="leave out the cases on virtual devices")
    add("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    add("--process", choices=PROCESSES, help=argparse.SUPPRESS)
    return parser


def _publish(family: str, records: Records) -> None:
    """Print a family's table, and plot it if matplotlib is installed."""
    record = records.read(family)
    if not record["cases"]:
        return
    print(f"\n## {family}\n\n{report.table(record['cases'])}", flush=True)
    if not missing("matplotlib"):
        title = f"{family} on {machine.title(record['machine'])}"
        report.plot(title, record["cases"], records.folder / f"{family}.svg")


def _config_from(arguments: argparse.Namespace) -> Config:
    default_seconds = 0.15 if arguments.quick else 4.0
    return Config(
        device=resolve_device(arguments.device, "run.py", "--device"),
        quick=arguments.quick,
        seconds=arguments.seconds or default_seconds,
        compile=not (arguments.quick or arguments.no_compile),
        patterns=tuple(arguments.case or ()),
    )


def _selected_families(arguments: argparse.Namespace) -> list[str]:
    families = list(dict.fromkeys(arguments.only or FAMILIES))
    if not arguments.group:
        return families
    return [family for family in families if getattr(family_module(family), "HAS_GROUPS", False)]


def _run_and_publish(
    families: list[str], configs: list[Config], records: Records, arguments: argparse.Namespace
) -> None:
    description = machine.describe(configs[0].device)
    for name, value in description.items():
        print(f"{name}: {value}")
    for family in families:
        records.start(family, description, arguments.quick)

    if any(getattr(arguments, option) for option in _OPTIONS_THAT_LEAVE_OUT_CASES):
        for config in configs:
            run_all(families, config, records, with_virtual_devices=not arguments.no_virtual)
        for family in families:
            _publish(family, records)
    else:
        # A whole run is long, so it finishes each family before it starts the next.
        for family in families:
            run_all([family], configs[0], records)
            records.mark_whole(family)
            _publish(family, records)


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    try:
        config = _config_from(arguments)
    except ValueError as error:
        parser.error(str(error))
    groups = dict.fromkeys(arguments.group or [None])
    configs = [dataclasses.replace(config, group=group) for group in groups]
    families = _selected_families(arguments)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop
    arguments.out.mkdir(parents=True, exist_ok=True)
    records = Records(arguments.out)
    if arguments.process:
        run_here(arguments.process, families, configs[0], records)
        return

    _run_and_publish(families, configs, records, arguments)
    results = [case for family in families for case in records.read(family)["cases"]]
    if not results:
        parser.error("no case was selected")
    if reason := missing("matplotlib"):
        print(f"\nJSON is in {arguments.out}. There are no plots, since {reason}.")
    else:
        print(f"\nJSON and plots are in {arguments.out}")
    if failed := [case["case"] for case in results if "failed" in case]:
        sys.exit(f"These cases failed: {'; '.join(failed)}")
    print(f"Cases measured: {len(results)}")


if __name__ == "__main__":
    main()
