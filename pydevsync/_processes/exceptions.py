"""Makes a ``multiprocessing`` child report its own uncaught exception.

It does so before it cleans up, since waiting for its queues and its own children may never end.
"""

import functools
import os
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .job import Job

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess


def patch_process(job: Job, module: ModuleType) -> None:
    """Report what escapes from ``Process.run``, which any subclass may have replaced."""
    bootstrap = module.BaseProcess._bootstrap

    @functools.wraps(bootstrap)
    def bootstrap_and_watch(process: "BaseProcess", *args: object, **kwargs: object) -> int:
        # An attribute of the instance comes before the method of whichever class it has.
        attributes = vars(process)
        instance_run = attributes.get("run")

        def run_and_watch() -> None:
            # The program gets its object back as it was, and may pickle it.
            del attributes["run"]
            if instance_run is not None:
                attributes["run"] = instance_run
            pid = os.getpid()
            try:
                process.run()
            except BaseException as error:
                if os.getpid() == pid:  # a plain fork of the child also ends here
                    _report(job, error, f"({process.name!r})")
                raise

        attributes["run"] = run_and_watch
        return bootstrap(process, *args, **kwargs)

    module.BaseProcess._bootstrap = bootstrap_and_watch


def patch_spawn(job: Job, module: Any) -> None:
    """Report what is raised while a new interpreter imports the program and reads its arguments."""
    main = module._main

    @functools.wraps(main)
    def main_and_watch(*args: object, **kwargs: object) -> int:
        try:
            return main(*args, **kwargs)
        except BaseException as error:
            _report(job, error, "(still starting)")
            raise

    module._main = main_and_watch


def _failure_to_report(job: Job, error: BaseException) -> BaseException | None:
    """Return the exception to report, or None if the child ends as it or its parent wished."""
    import traceback

    if isinstance(error, SystemExit):
        # torch.multiprocessing.spawn catches what its function raises, and exits.
        frames = [frame for frame, _line in traceback.walk_tb(error.__traceback__)]
        raising_frame = frames[-1]
        if raising_frame.f_globals.get("__name__") == "torch.multiprocessing.spawn":
            return error.__context__
        return None
    if isinstance(error, KeyboardInterrupt) and os.path.exists(job.interruption_path(os.getpid())):
        return None
    return error


def _report(job: Job, error: BaseException, description: str) -> None:
    """Report this process's uncaught exception. ``description`` follows its pid in the report."""
    import traceback

    failure = _failure_to_report(job, error)
    if failure is None:
        return
    if job.fails_fast:
        # The job ends before Python can print the traceback.
        details = "\n" + "".join(traceback.format_exception(failure))
    else:
        details = " " + "".join(traceback.format_exception_only(failure))
    job.report(
        f"child process {os.getpid()} {description} ended with an uncaught exception:"
        f"{details.rstrip()}"
    )
