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
from records import Records
from run import FAMILIES, family_module

PAGE = Path(__file__).resolve().parent.parent / "docs" / "benchmarks.md"
SECTION_PREFIX = "## Figures: "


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


def machine_section(by_family: dict[str, Result]) -> str:
    """Return one machine's part of the page: its description, then a table for each family."""
    description = by_family[FAMILIES[0]]["machine"]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the folder that run.py has written")
    arguments = parser.parse_args()
    try:
        by_family = read_run(arguments.results)
    except UnfitRun as error:
        parser.error(
            f"{error}. The page is unchanged. `run.py --only FAMILY` runs one family again."
        )
    PAGE.write_text(with_section(PAGE.read_text(), machine_section(by_family)))


if __name__ == "__main__":
    main()
