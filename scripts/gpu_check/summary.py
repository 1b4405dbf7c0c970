"""The output folder: summary.json, which is whole at every moment, and a log for each stage."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

NOT_RUN, RUNNING = "not run", "running"
PASSED, FAILED, TIMED_OUT, UNAVAILABLE = "passed", "failed", "timed out", "unavailable"

NOT_SHOWN_BY_ONE_GPU = (
    "the probes of links between GPUs",
    "peer kernels",
    "NCCL between devices",
    "whether the copies of a collective overlap",
    "the cost of DataParallel's transfers",
    "NCCL calls from several threads at once",
)


def write_json(path: Path, value: object) -> None:
    """Replace ``path`` by a rename, so that a reader never finds half of it."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(value, indent=1))
    partial.replace(path)


def _recorded_stages(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text())
        return content["earlier runs"] | content["stages"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}


class Summary:
    """The state of a run. Stages that only an earlier run in the folder had are kept apart."""

    def __init__(self, folder: Path, names: Sequence[str], rehearsal: bool) -> None:
        self.folder = folder
        self.rehearsal = rehearsal
        self.stages: dict[str, dict[str, Any]] = {name: {"status": NOT_RUN} for name in names}
        recorded = _recorded_stages(folder / "summary.json")
        self._earlier = {name: stage for name, stage in recorded.items() if name not in names}
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            self.log_of(name).unlink(missing_ok=True)
        self._write()

    def log_of(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def update(self, name: str, **fields: object) -> None:
        """Set fields of a stage, and rewrite the file if that changes anything."""
        updated = self.stages[name] | fields
        if updated != self.stages[name]:
            self.stages[name] = updated
            self._write()

    def left(self) -> list[str]:
        """Return the stages that have not passed."""
        return [name for name, stage in self.stages.items() if stage["status"] != PASSED]

    def succeeded(self) -> bool:
        accepted = (PASSED, UNAVAILABLE) if self.rehearsal else (PASSED,)
        return all(stage["status"] in accepted for stage in self.stages.values())

    def _write(self) -> None:
        content = {
            "rehearsal": self.rehearsal,
            "left": self.left(),
            "one GPU cannot show": NOT_SHOWN_BY_ONE_GPU,
            "stages": self.stages,
            "earlier runs": self._earlier,
        }
        write_json(self.folder / "summary.json", content)
