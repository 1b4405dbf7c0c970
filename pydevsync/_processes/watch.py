"""Sets up the reports of failed children in one process of ``pydevsync run``."""

import functools
from types import ModuleType

from .. import _settings
from .._import_hook import AfterImport
from . import exceptions
from .job import Job
from .poller import Poller
from .signals import SignalWatcher

# The second is a copy of the first that pickles with dill. Hugging Face's datasets uses it.
_PACKAGES = ("multiprocessing", "multiprocess")


def start() -> None:
    """Patch each part of ``multiprocessing`` if and when the program imports it."""
    mark = _settings.job_mark()
    if mark is None:
        return
    poller = Poller()
    job = Job(mark, root=_settings.fail_fast_root(), poller=poller)
    watcher = SignalWatcher(job, poller)
    watcher.patch_os()

    def patch_package(package: ModuleType) -> None:
        name = package.__name__
        AfterImport(f"{name}.process", functools.partial(exceptions.patch_process, job))
        AfterImport(f"{name}.spawn", functools.partial(exceptions.patch_spawn, job))
        AfterImport(f"{name}.popen_fork", watcher.patch_popen_fork)
        AfterImport(f"{name}.popen_forkserver", watcher.patch_popen_forkserver)

    for name in _PACKAGES:
        AfterImport(name, patch_package)
