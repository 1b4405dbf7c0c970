"""Runs the benchmarks on this machine. docs/benchmarks.md explains the method."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import report
import torch
from harness import Config, measure

from pydevsync._devices import resolve_device

FAMILIES = (
    "loss",
    "sharded_loss",
    "fused_head",
    "migration",
    "collectives",
    "data_parallel",
    "auto_align",
    "distributed",
)

# A family's module has a generator of cases for each kind of process that it needs. Huge pages
# must be asked for before torch starts, and virtual devices would hide the real ones.
PROCESSES = {"cases": {}, "huge_page_cases": {"THP_MEM_ALLOC_ENABLE": "1"}, "virtual_cases": {}}


def run_here(kind: str, families: list[str], config: Config) -> dict[str, list[report.Result]]:
    if kind == "virtual_cases":
        from pydevsync.testing import enable_virtual_devices

        config = Config(enable_virtual_devices(4)[0], config.quick)
    results: dict[str, list[report.Result]] = {family: [] for family in families}
    for family in families:
        torch.manual_seed(0)
        for case in getattr(importlib.import_module(f"families.{family}"), kind)(config):
            if isinstance(case, dict):  # measured already, in other processes
                results[family].append(case)
                continue
            case.name += " (virtual devices: host time only)" if kind == "virtual_cases" else ""
            print(f"{family}: {case.name}", file=sys.stderr, flush=True)
            results[family].append(measure(case, config))
            del case  # its tensors, before the next case makes its own
    return results


def run_apart(kind: str, families: list[str], config: Config) -> dict[str, list[report.Result]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--process", kind, "--out", folder]
        command += ["--device", str(config.device), *["--quick"] * config.quick]
        command += [f"--only={family}" for family in families]
        subprocess.run(command, env={**os.environ, **PROCESSES[kind]}, check=True)
        return json.loads((Path(folder) / "results.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, no torch.compile")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="DIR")
    parser.add_argument("--only", action="append", choices=FAMILIES, help="may be repeated")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--process", choices=PROCESSES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    try:
        config = Config(resolve_device(arguments.device, "run.py", "--device"), arguments.quick)
    except ValueError as error:
        parser.error(str(error))
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop
    families = list(dict.fromkeys(arguments.only or FAMILIES))
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.process:
        part = run_here(arguments.process, families, config)
        (arguments.out / "results.json").write_text(json.dumps(part))
        return

    machine = report.machine(config.device)
    results: dict[str, list[report.Result]] = {family: [] for family in families}
    for kind in PROCESSES:
        chosen = [f for f in families if hasattr(importlib.import_module(f"families.{f}"), kind)]
        if not chosen or (
            kind == "huge_page_cases" and (config.quick or config.device.type != "cpu")
        ):
            continue
        for family, part in (run_here if kind == "cases" else run_apart)(
            kind, chosen, config
        ).items():
            results[family] += part

    print("\n".join(f"{name}: {value}" for name, value in machine.items()))
    hardware = ", ".join(machine["gpus"]) if config.device.type == "cuda" else machine["processor"]
    for family, cases in results.items():
        print(f"\n## {family}\n\n{report.table(cases)}")
        record = {"machine": machine, "quick": config.quick, "cases": cases}
        (arguments.out / f"{family}.json").write_text(json.dumps(record, indent=1))
        title = f"{family} on {hardware}, {machine['threads']} threads"
        report.plot(title, cases, arguments.out / f"{family}.svg")
    print(f"\nJSON and plots are in {arguments.out}")


if __name__ == "__main__":
    main()
