"""The results on disk: a JSON file for each family, which gains each case as it ends."""

import json
from pathlib import Path
from typing import Any

from case import Result


class Records:
    """A run and its child processes take turns to add to the same files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def start(self, family: str, machine: dict[str, Any], quick: bool) -> None:
        self._write(family, {"machine": machine, "quick": quick, "cases": []})

    def add(self, family: str, result: Result) -> None:
        record = self._read(family)
        record["cases"].append(result)
        self._write(family, record)

    def cases(self, family: str) -> list[Result]:
        return self._read(family)["cases"]

    def _read(self, family: str) -> dict[str, Any]:
        return json.loads((self.folder / f"{family}.json").read_text())

    def _write(self, family: str, record: dict[str, Any]) -> None:
        """Replace the file by a rename, so that it is whole whenever the run is cut off."""
        partial = self.folder / f"{family}.partial"
        partial.write_text(json.dumps(record, indent=1))
        partial.replace(self.folder / f"{family}.json")
