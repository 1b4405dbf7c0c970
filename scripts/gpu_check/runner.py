"""Runs stages as child processes, and ends them at their deadlines."""

import contextlib
import dataclasses
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpu_check.summary import FAILED, PASSED, RUNNING, TIMED_OUT, UNAVAILABLE, Summary

Command = list[str]

# From here `python -m` finds this package, and no source tree hides the installed project.
_WORKING_FOLDER = Path(__file__).resolve().parent.parent
_POLL_SECONDS = 0.05
# The time between an interrupt and a kill, in which pytest prints the failures that it has.
_GRACE_SECONDS = 2.0


@dataclasses.dataclass
class Stage:
    """Commands that run at the same time and share a log. It passes if all exit with 0.

    Attributes:
        results: A folder whose JSON files go into the summary whenever they change.
        limit: In seconds.
        environment: Added to that of this process.
        required: Later stages run only if this one passes.
        beside: It starts together with the stage of this name, if that one is just before it.
        refusal: A pattern. If it is in the log of a failure, the stage is only unavailable.
    """

    name: str
    commands: list[Command]
    results: Path | None = None
    limit: float = math.inf
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    required: bool = False
    beside: str | None = None
    refusal: str | None = None


def _signal_group(process: subprocess.Popen[bytes], number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


class _Run:
    """A stage in progress. Each of its commands leads a process group of its own."""

    def __init__(self, stage: Stage, summary: Summary) -> None:
        self.stage = stage
        self.has_ended = False
        self._summary = summary
        self._log = summary.log_of(stage.name)
        self._start = time.monotonic()
        self._started: list[subprocess.Popen[bytes]] = []
        self._live: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        lines = [shlex.join(command) for command in self.stage.commands]
        self._summary.update(self.stage.name, status=RUNNING, commands=lines)
        print(f"{self.stage.name}: {RUNNING}", file=sys.stderr, flush=True)
        with self._log.open("ab") as log:
            for command in self.stage.commands:
                try:
                    process = subprocess.Popen(
                        command,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        cwd=_WORKING_FOLDER,
                        env=os.environ | self.stage.environment,
                        preexec_fn=os.setpgrp,
                    )
                except OSError as error:
                    self.end(UNAVAILABLE, f"{command[0]} cannot be started: {error.strerror}")
                    return
                self._started.append(process)
                self._live.append(process)

    def poll(self) -> None:
        """Record new results, and end the stage if it is done or past its limit."""
        self._reap()
        is_late = time.monotonic() - self._start >= self.stage.limit
        if not self._live or (is_late and any(self._exit_codes())):
            self.end(*self._verdict())
        elif is_late:
            self.end(TIMED_OUT, f"ended at its limit of {self.stage.limit:g} s")
        else:
            self._summary.update(self.stage.name, results=self._results())

    def end(self, status: str, note: str) -> None:
        """End what still runs, and record the outcome."""
        self.has_ended = True
        try:
            seconds = round(time.monotonic() - self._start, 1)
            self._summary.update(self.stage.name, status=status, note=note, seconds=seconds)
        finally:
            self._end_processes()
        exit_codes = self._exit_codes()
        self._summary.update(self.stage.name, results=self._results(), exit_codes=exit_codes)

    def _exit_codes(self) -> list[int | None]:
        """Return each command's exit status, or None while it runs."""
        return [process.returncode for process in self._started]

    def _reap(self) -> None:
        for process in list(self._live):
            if process.poll() is not None:
                _signal_group(process, signal.SIGKILL)  # whatever it has left behind
                self._live.remove(process)

    def _end_processes(self) -> None:
        for number in (signal.SIGINT, signal.SIGKILL):
            for process in self._live:
                _signal_group(process, number)
            # Even a killed process can stay, if it is stuck in the GPU's driver.
            patience = time.monotonic() + _GRACE_SECONDS
            while self._live and time.monotonic() < patience:
                time.sleep(_POLL_SECONDS)
                self._reap()

    def _verdict(self) -> tuple[str, str]:
        """Return the status that the exit codes give the stage, and a note from its log."""
        lines = self._log.read_text(errors="replace").strip().splitlines() or [""]
        if not any(self._exit_codes()):
            return PASSED, lines[-1]
        for line in lines:
            if self.stage.refusal and re.search(self.stage.refusal, line):
                return UNAVAILABLE, line
        return FAILED, f"exit status {', '.join(map(str, self._exit_codes()))}; {lines[-1]}"

    def _results(self) -> dict[str, Any]:
        """The commands replace their files by a rename, so each is whole."""
        if self.stage.results is None:
            return {}
        paths = sorted(self.stage.results.glob("*.json"))
        return {path.stem: json.loads(path.read_text()) for path in paths}


def _side_by_side(stages: Sequence[Stage]) -> list[list[Stage]]:
    groups: list[list[Stage]] = []
    for stage in stages:
        if groups and stage.beside == groups[-1][-1].name:
            groups[-1].append(stage)
        else:
            groups.append([stage])
    return groups


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[str]]:
    """Yield a list that gains the name of each signal that would have ended this process."""
    received: list[str] = []

    def note(number: int, frame: object) -> None:
        received.append(signal.Signals(number).name)

    numbers = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
    handlers = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run_stages(stages: Sequence[Stage], summary: Summary, seconds: float) -> None:
    """Run the stages in order, until ``seconds`` have passed or a signal cuts the run off."""
    deadline = time.monotonic() + seconds
    with _noting_signals() as signals:

        def reason_to_stop() -> str | None:
            if signals:
                return f"cut off by {signals[0]}"
            if time.monotonic() >= deadline:
                return f"cut off at the overall limit of {seconds:g} s"
            return None

        obstacle = None
        for group in _side_by_side(stages):
            if reason := obstacle or reason_to_stop():
                for stage in group:
                    summary.update(stage.name, note=reason)
                continue
            runs = [_Run(stage, summary) for stage in group]
            try:
                for run in runs:
                    run.start()
                while not reason_to_stop() and not all(run.has_ended for run in runs):
                    time.sleep(_POLL_SECONDS)
                    for run in runs:
                        if not run.has_ended:
                            run.poll()
            finally:
                for run in runs:
                    if not run.has_ended:
                        run.end(TIMED_OUT, reason_to_stop() or "cut off by an error")
            for stage in group:
                if stage.required and summary.stages[stage.name]["status"] != PASSED:
                    obstacle = f"{stage.name} did not pass"
