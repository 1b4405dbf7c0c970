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

import report
import torch
from case import HEADLINE, VARIANTS, Case, Config, LazyCase, Result
from families import has_virtual_gpus, missing
from harness import measure, reason_of
from records import Records

from pydevsync._devices import resolve_device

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


def _module_of(family: str) -> ModuleType:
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
        for case in getattr(_module_of(family), kind)(config):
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
    if kind in VIRTUAL_DEVICES:
        from pydevsync.testing import enable_virtual_devices

        config = dataclasses.replace(
            config, device=enable_virtual_devices(VIRTUAL_DEVICES[kind])[0]
        )
    for family in families:
        for result in _results(kind, family, config):
            records.add(family, result)


def run_apart(kind: str, families: list[str], config: Config, records: Records) -> None:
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


def run_all(families: list[str], config: Config, records: Records, virtual: bool) -> None:
    def having(kind: str) -> list[str]:
        return [family for family in families if hasattr(_module_of(family), kind)]

    run_here("cases", having("cases"), config, records)
    wants_huge_pages = config.device.type == "cpu" and not config.quick and config.group is None
    if wants_huge_pages and having("huge_page_cases"):
        run_apart("huge_page_cases", having("huge_page_cases"), config, records)
    if having("cpu_only_cases"):
        run_apart("cpu_only_cases", having("cpu_only_cases"), config, records)
    for kind in VIRTUAL_DEVICES:
        if virtual and having(kind):
            run_apart(kind, having(kind), config, records)
    if virtual and having("virtual_gpu_cases") and has_virtual_gpus():
        run_apart("virtual_gpu_cases", having("virtual_gpu_cases"), config, records)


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


def _publish(results: dict[str, list[Result]], machine: Result, folder: Path) -> None:
    print("\n".join(f"{name}: {value}" for name, value in machine.items()))
    for family, cases in results.items():
        print(f"\n## {family}\n\n{report.table(cases)}")
    if reason := missing("matplotlib"):
        print(f"\nJSON is in {folder}. There are no plots, since {reason}.")
        return
    on_gpu = machine["device"].startswith("cuda")
    hardware = ", ".join(machine["gpus"]) if on_gpu else machine["processor"]
    for family, cases in results.items():
        title = f"{family} on {hardware}, {machine['threads']} threads"
        report.plot(title, cases, folder / f"{family}.svg")
    print(f"\nJSON and plots are in {folder}")


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    try:
        device = resolve_device(arguments.device, "run.py", "--device")
    except ValueError as error:
        parser.error(str(error))
    config = Config(
        device=device,
        quick=arguments.quick,
        seconds=arguments.seconds or (0.15 if arguments.quick else 4.0),
        compile=not (arguments.quick or arguments.no_compile),
        patterns=tuple(arguments.case or ()),
    )
    groups = dict.fromkeys(arguments.group or [None])
    configs = [dataclasses.replace(config, group=group) for group in groups]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop
    families = list(dict.fromkeys(arguments.only or FAMILIES))
    if arguments.group:
        families = [
            family for family in families if getattr(_module_of(family), "HAS_GROUPS", False)
        ]
    arguments.out.mkdir(parents=True, exist_ok=True)
    records = Records(arguments.out)
    if arguments.process:
        run_here(arguments.process, families, configs[0], records)
        return

    machine = report.machine(device)
    for family in families:
        records.start(family, machine, config.quick)
    for group_config in configs:
        run_all(families, group_config, records, virtual=not arguments.no_virtual)
    results = {family: cases for family in families if (cases := records.cases(family))}
    if not results:
        parser.error("no case was selected")
    _publish(results, machine, arguments.out)
    failed = [case["case"] for cases in results.values() for case in cases if "failed" in case]
    if failed:
        sys.exit(f"These cases failed: {'; '.join(failed)}")
    print(f"Cases measured: {sum(map(len, results.values()))}")


if __name__ == "__main__":
    main()
