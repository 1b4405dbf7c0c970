"""What ``pydevsync run`` does in the program's own processes, once they have imported torch."""

import atexit
import os
import threading
import warnings

from pydevsync import _settings
from pydevsync._align.context import MAX_BYTES
from pydevsync._cli.report import report_repairs
from pydevsync._cli.run import FEATURES
from pydevsync._errors import DeviceWarning
from pydevsync._integrations import installation
from pydevsync._parallel import batching


def set_up_process() -> None:
    """Set up the program's process, or one of its children, which has just imported torch."""
    virtual_gpus = _settings.virtual_gpus()
    if virtual_gpus is not None:
        # This needs torch.distributed, which some builds of torch lack.
        from pydevsync.testing import _cuda

        count, bytes_each = virtual_gpus
        _cuda.enable(count, bytes_each)

    enabled = _settings.run_features()
    features = {feature: feature in enabled for feature in FEATURES}
    needs_install = any(features[feature] for feature in FEATURES if feature != "check")
    if not needs_install:
        # The program may still use pydevsync.DataParallel itself.
        batching.checks_allowed = features["check"]
        return
    installation.install(
        **features,
        max_bytes=_settings.run_max_bytes() or MAX_BYTES,
        micro_batches=_settings.run_micro_batches(),
    )
    if threading.current_thread() is not threading.main_thread():
        message = "pydevsync run: the main thread is not aligned, as another imported torch first."
        warnings.warn(message, DeviceWarning, stacklevel=1)
    atexit.register(report_repairs, os.getpid())
