"""Writes the figures of one whole run into docs/benchmarks.md, as the section for its machine.

The page's method, and the sections of other machines, stay as they are.
"""

import argparse
import inspect
import re
from pathlib import Path

import machine
import report
from case import Result
from families.loss_cases import COPY
from records import Records
from run import FAMILIES, family_module

PAGE = Path(__file__).resolve().parent.parent / "docs" / "benchmarks.md"
SECTION_PREFIX = "## Figures: "
CHART = PAGE.with_name("loss.svg")
# The README's chart shows these cases of the loss: the main ones, and two in which we lose.
CHART_CASES = (
    "2048 x 50257 fp32",
    "2048 x 50257 bf16",
    "2048 x 50257 fp32, THP_MEM_ALLOC_ENABLE=1",
    "2048 x 50257 bf16, THP_MEM_ALLOC_ENABLE=1",
    "4096 x 1000 fp32",
    "64 x 10 fp32",
    "64 x 10 bf16",
)


class UnfitRun(Exception):
    """The results in a folder are not those of one whole run."""


def _without_measurements(description: Result) -> Result:
    return {name: value for name, value in description.items() if name != machine.BANDWIDTH}


def read_run(folder: Path) -> dict[str, Result]:
    """Return the record of each family, after checking that together they are one whole run."""
    records = Records(folder)
    if absent := [family for family in FAMILIES if not records.has(family)]:
        raise UnfitRun(f"there are no results of {', '.join(absent)}")
    by_family = {family: records.read(family) for family in FAMILIES}
    first_machine = _without_measurements(by_family[FAMILIES[0]]["machine"])
    for family, record in by_family.items():
        if _without_measurements(record["machine"]) != first_machine:
            raise UnfitRun(f"{family} and {FAMILIES[0]} ran on different machines or packages")
        if not record["is_whole"]:
            raise UnfitRun(f"the run of {family} was quick, left out cases, or did not end")
        for case in record["cases"]:
            if "failed" in case:
                raise UnfitRun(f"in {family}, the case {case['case']!r} failed")
    return by_family


def _machine_table(description: Result) -> str:
    lines = ["| setting | value |", "| --- | --- |"]
    for name, value in description.items():
        if isinstance(value, list):
            value = ", ".join(value) or "none"
        lines.append(f"| {name} | {value} |")
    return "\n".join(lines)


def _range_of_bandwidths(by_family: dict[str, Result]) -> str:
    """Return the copy bandwidth, which differs between families if some were run again."""
    bandwidths = [record["machine"][machine.BANDWIDTH] for record in by_family.values()]
    if min(bandwidths) == max(bandwidths):
        return str(bandwidths[0])
    return f"{min(bandwidths)} to {max(bandwidths)}"


def machine_section(by_family: dict[str, Result]) -> str:
    """Return one machine's part of the page: its description, then a table for each family."""
    description = by_family[FAMILIES[0]]["machine"]
    description = description | {machine.BANDWIDTH: _range_of_bandwidths(by_family)}
    parts = [SECTION_PREFIX + machine.title(description), _machine_table(description)]
    for family, record in by_family.items():
        if record["cases"]:
            parts.append(f"### `{family}`")
            parts.append(inspect.getdoc(family_module(family)) or "")
            parts.append(report.published_table(record["cases"]))
    return "\n\n".join(parts) + "\n"


def with_section(page: str, section: str) -> str:
    """Return the page with this section in place of the one with its title, or else at the end."""
    method, *sections = re.split(f"^(?={SECTION_PREFIX})", page, flags=re.MULTILINE)
    by_title = {text.splitlines()[0]: text for text in [*sections, section]}
    return "\n\n".join(text.rstrip("\n") for text in [method, *by_title.values()]) + "\n"


def draw_chart(loss_record: Result) -> None:
    """Draw the README's chart. It leaves out the plain copy, which is a bound and no peer."""
    by_name = {case["case"]: case["contenders"] for case in loss_record["cases"]}
    cases = []
    for name in CHART_CASES:
        peers = {peer: row for peer, row in by_name[name].items() if peer != COPY}
        cases.append({"case": name, "contenders": peers})
    title = f"cross_entropy, forward plus backward, on {machine.title(loss_record['machine'])}"
    report.plot(title, cases, CHART)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the folder that run.py has written")
    parser.add_argument("--chart", action="store_true", help="also draw the README's chart")
    arguments = parser.parse_args()
    try:
        by_family = read_run(arguments.results)
    except UnfitRun as error:
        parser.error(
            f"{error}. The page is unchanged. `run.py --only FAMILY` runs one family again."
        )
    PAGE.write_text(with_section(PAGE.read_text(), machine_section(by_family)))
    if arguments.chart:
        draw_chart(by_family["loss"])


if __name__ == "__main__":
    main()
