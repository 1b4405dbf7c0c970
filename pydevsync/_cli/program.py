"""What ``pydevsync run`` does in the program's own processes, once they have imported torch."""

import atexit
import os
import threading
import warnings

from pydevsync import _settings
from pydevsync._cli.report import report_repairs
from pydevsync._cli.run import REPAIRS
from pydevsync._integrations import installation
from pydevsync.testing import _cuda


def begin() -> None:
    """Set up the program's process, or one of its children, which has just imported torch."""
    if virtual_gpus := _settings.virtual_gpus():
        _cuda.enable(*virtual_gpus)
    features = _settings.run_features()
    repairs = {name: name in features for name in REPAIRS}
    if not any(repairs.values()):
        return
    installation.install(**repairs)
    if threading.current_thread() is not threading.main_thread():
        message = "pydevsync run: the main thread is not aligned, as another imported torch first."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    atexit.register(report_repairs, os.getpid())
