"""Keeps the output folder: summary.json, which is always whole, and a log for each stage."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

# The statuses of a stage.
NOT_RUN = "not run"
RUNNING = "running"
PASSED = "passed"
FAILED = "failed"
TIMED_OUT = "timed out"
UNAVAILABLE = "unavailable"  # its program is missing, or does not support this machine

NOT_SHOWN_BY_ONE_GPU = (
    "the probes of links between GPUs",
    "peer kernels",
    "NCCL between devices",
    "whether the copies of a collective overlap",
    "the cost of DataParallel's transfers",
    "NCCL calls from several threads at once",
)


class StageRecord(TypedDict, total=False):
    """What summary.json holds about a stage. It always has a status."""

    status: str
    note: str  # why it has that status, or the last line of its log
    commands: list[str]
    seconds: float
    exit_codes: list[int | None]
    results: dict[str, Any]  # by name, the contents of the JSON files that it wrote


def write_json(path: Path, value: object) -> None:
    """Replace ``path`` by a rename, so that a reader never finds half of it."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(value, indent=1))
    partial.replace(path)


def _read_stages(path: Path) -> dict[str, StageRecord]:
    """Return all the stages in an earlier summary, or none if it is missing or unreadable."""
    try:
        content = json.loads(path.read_text())
        return content["earlier runs"] | content["stages"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}


class Summary:
    """The state of a run. Stages that only an earlier run in the folder had are kept apart."""

    def __init__(self, folder: Path, names: Sequence[str], *, rehearsal: bool) -> None:
        self.folder = folder
        self.rehearsal = rehearsal
        self.stages = {name: StageRecord(status=NOT_RUN) for name in names}
        recorded = _read_stages(folder / "summary.json")
        self._earlier = {name: stage for name, stage in recorded.items() if name not in names}
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            self.log_path(name).unlink(missing_ok=True)
        self._write()

    def log_path(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def update(self, name: str, **fields: object) -> None:
        """Set fields of a stage, and rewrite the file if that changes anything."""
        updated = self.stages[name] | fields
        if updated != self.stages[name]:
            self.stages[name] = updated
            self._write()

    def stages_left(self) -> list[str]:
        """Return the stages that have not passed."""
        return [name for name, stage in self.stages.items() if stage["status"] != PASSED]

    def succeeded(self) -> bool:
        """Return whether every stage passed. In a rehearsal, one may be unavailable."""
        accepted = (PASSED, UNAVAILABLE) if self.rehearsal else (PASSED,)
        return all(stage["status"] in accepted for stage in self.stages.values())

    def _write(self) -> None:
        content = {
            "rehearsal": self.rehearsal,
            "left": self.stages_left(),
            "one GPU cannot show": NOT_SHOWN_BY_ONE_GPU,
            "stages": self.stages,
            "earlier runs": self._earlier,
        }
        write_json(self.folder / "summary.json", content)
