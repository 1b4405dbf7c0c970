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
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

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
        results_folder: Its JSON files go into the summary whenever they change.
        time_limit: In seconds.
        environment: Added to that of this process.
        required: Later stages run only if this one passes.
        runs_beside: It starts together with the stage of this name, if that one is just before it.
        unavailable_pattern: If the log of a failure matches this, the stage is only unavailable.
    """

    name: str
    commands: list[Command]
    results_folder: Path | None = None
    time_limit: float = math.inf
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    required: bool = False
    runs_beside: str | None = None
    unavailable_pattern: str | None = None


def _signal_group(process: subprocess.Popen[bytes], number: signal.Signals) -> None:
    """Signal what is left of the process group that ``process`` leads."""
    # For a group that has only zombies left, macOS raises PermissionError.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


class _StageRun:
    """A stage in progress. Each of its commands leads a process group of its own."""

    def __init__(self, stage: Stage, summary: Summary) -> None:
        self.stage = stage
        self.has_ended = False
        self._summary = summary
        self._log = summary.log_path(stage.name)
        self._start_time = time.monotonic()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._running: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        """Start every command. If one cannot be started, the stage is unavailable."""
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
                self._processes.append(process)
                self._running.append(process)

    def poll(self) -> None:
        """Record new results, and end the stage if it is done or past its limit."""
        self._reap()
        is_late = time.monotonic() - self._start_time >= self.stage.time_limit
        # A failure says more than a timeout, so a slower command must not hide it.
        if not self._running or (is_late and self._has_failed()):
            status, note = self._judge()
            self.end(status, note)
        elif is_late:
            self.end(TIMED_OUT, f"ended at its limit of {self.stage.time_limit:g} s")
        else:
            self._summary.update(self.stage.name, results=self._read_results())

    def end(self, status: str, note: str) -> None:
        """End what still runs, and record the outcome."""
        self.has_ended = True
        try:
            seconds = round(time.monotonic() - self._start_time, 1)
            self._summary.update(self.stage.name, status=status, note=note, seconds=seconds)
        finally:
            self._end_processes()
        exit_codes = self._exit_codes()
        self._summary.update(self.stage.name, results=self._read_results(), exit_codes=exit_codes)

    def _exit_codes(self) -> list[int | None]:
        """Return each command's exit status, or None while it runs."""
        return [process.returncode for process in self._processes]

    def _has_failed(self) -> bool:
        return any(code not in (0, None) for code in self._exit_codes())

    def _reap(self) -> None:
        """Collect the commands that have ended."""
        for process in list(self._running):
            if process.poll() is not None:
                _signal_group(process, signal.SIGKILL)  # whatever it has left behind
                self._running.remove(process)

    def _end_processes(self) -> None:
        """Interrupt the commands that still run, and kill those that do not end in time."""
        for number in (signal.SIGINT, signal.SIGKILL):
            for process in self._running:
                _signal_group(process, number)
            # Even a killed process can stay, if it is stuck in the GPU's driver.
            deadline = time.monotonic() + _GRACE_SECONDS
            while self._running and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                self._reap()

    def _judge(self) -> tuple[str, str]:
        """Return the status that the exit codes give the stage, and a note from its log."""
        lines = self._log.read_text(errors="replace").strip().splitlines()
        last_line = lines[-1] if lines else ""
        if not self._has_failed():
            return PASSED, last_line
        if self.stage.unavailable_pattern is not None:
            for line in lines:
                if re.search(self.stage.unavailable_pattern, line):
                    return UNAVAILABLE, line
        exit_codes = ", ".join(str(code) for code in self._exit_codes())
        return FAILED, f"exit status {exit_codes}; {last_line}"

    def _read_results(self) -> dict[str, object]:
        """Return the stage's JSON files by name. Each is whole, since a rename replaces it."""
        if self.stage.results_folder is None:
            return {}
        paths = sorted(self.stage.results_folder.glob("*.json"))
        return {path.stem: json.loads(path.read_text()) for path in paths}


def _group_concurrent(stages: Sequence[Stage]) -> list[list[Stage]]:
    """Return the stages in order, in groups of those that run at the same time."""
    groups: list[list[Stage]] = []
    previous_name = None
    for stage in stages:
        if groups and stage.runs_beside == previous_name:
            groups[-1].append(stage)
        else:
            groups.append([stage])
        previous_name = stage.name
    return groups


@contextlib.contextmanager
def _recording_signals() -> Iterator[list[str]]:
    """Yield a list that gains the name of each signal that would have ended this process."""
    received: list[str] = []

    def record(number: int, frame: object) -> None:
        received.append(signal.Signals(number).name)

    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, record) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _run_together(
    stages: Sequence[Stage], summary: Summary, reason_to_stop: Callable[[], str | None]
) -> None:
    """Run the stages at the same time, until all have ended or there is a reason to stop."""
    runs = [_StageRun(stage, summary) for stage in stages]

    def unfinished_runs() -> list[_StageRun]:
        return [run for run in runs if not run.has_ended]

    try:
        for run in runs:
            run.start()
        while reason_to_stop() is None and unfinished_runs():
            time.sleep(_POLL_SECONDS)
            for run in unfinished_runs():
                run.poll()
    finally:
        for run in unfinished_runs():
            run.end(TIMED_OUT, reason_to_stop() or "cut off by an error")


def run_stages(stages: Sequence[Stage], summary: Summary, seconds: float) -> None:
    """Run the stages in order, until ``seconds`` have passed or a signal cuts the run off."""
    deadline = time.monotonic() + seconds
    failed_requirement = None
    with _recording_signals() as signals:

        def reason_to_stop() -> str | None:
            if failed_requirement is not None:
                return f"{failed_requirement} did not pass"
            if signals:
                return f"cut off by {signals[0]}"
            if time.monotonic() >= deadline:
                return f"cut off at the overall limit of {seconds:g} s"
            return None

        for group in _group_concurrent(stages):
            reason = reason_to_stop()
            if reason is not None:
                for stage in group:
                    summary.update(stage.name, note=reason)
                continue
            _run_together(group, summary, reason_to_stop)
            for stage in group:
                if stage.required and summary.stages[stage.name]["status"] != PASSED:
                    failed_requirement = stage.name
