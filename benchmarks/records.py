"""The results on disk: a JSON file for each family, which gains each case as it ends."""

import json
from pathlib import Path

from case import Result


class Records:
    """The files in one folder. A run and its child processes take turns to add to them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def start(self, family: str, machine: Result, quick: bool) -> None:
        """Begin a family's record, in place of any earlier one."""
        self._write(family, {"machine": machine, "quick": quick, "is_whole": False, "cases": []})

    def add(self, family: str, result: Result) -> None:
        record = self.read(family)
        record["cases"].append(result)
        self._write(family, record)

    def mark_whole(self, family: str) -> None:
        """Note that every case of a family has been run, at its full size."""
        self._write(family, self.read(family) | {"is_whole": True})

    def has(self, family: str) -> bool:
        return self._path(family).exists()

    def read(self, family: str) -> Result:
        return json.loads(self._path(family).read_text())

    def _path(self, family: str) -> Path:
        return self.folder / f"{family}.json"

    def _write(self, family: str, record: Result) -> None:
        """Replace the file by a rename, so that it can be read whenever the run is cut off."""
        partial = self._path(family).with_suffix(".partial")
        partial.write_text(json.dumps(record, indent=1))
        partial.replace(self._path(family))
