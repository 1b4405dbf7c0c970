"""What ``pydevsync run`` does in the program's own processes, once they have imported torch."""

import atexit
import os
import threading
import warnings

from pydevsync import _settings
from pydevsync._align.context import MAX_BYTES
from pydevsync._cli.report import report_repairs
from pydevsync._cli.run import REPAIRS
from pydevsync._errors import DeviceWarning
from pydevsync._integrations import installation
from pydevsync._parallel import batching
from pydevsync.testing import _cuda


def begin() -> None:
    """Set up the program's process, or one of its children, which has just imported torch."""
    if virtual_gpus := _settings.virtual_gpus():
        _cuda.enable(*virtual_gpus)
    features = _settings.run_features()
    repairs = {name: name in features for name in REPAIRS}
    max_bytes = _settings.run_max_bytes() or MAX_BYTES
    if not any(repairs[name] for name in REPAIRS if name != "check"):
        batching.checks_allowed = repairs["check"]
        return
    installation.install(
        **repairs, max_bytes=max_bytes, micro_batches=_settings.run_micro_batches()
    )
    if threading.current_thread() is not threading.main_thread():
        message = "pydevsync run: the main thread is not aligned, as another imported torch first."
        warnings.warn(message, DeviceWarning, stacklevel=1)
    atexit.register(report_repairs, os.getpid())
