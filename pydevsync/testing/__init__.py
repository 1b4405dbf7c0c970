"""Virtual accelerators and their instruments, for testing multi-device code without the devices.

The instruments serve both the devices of ``enable_virtual_devices`` and the virtual GPUs of
``pydevsync run --virtual-gpus``.

The devices themselves are the C++ of ``csrc/``, which ``_library.py`` compiles. ``_devices.py``
registers them with torch as ``virt``, and ``_cuda/`` as ``cuda``. The instruments are in
``_controls.py`` and ``_timeline.py``.
"""

from pydevsync.testing._controls import check_streams, faulty_pair, traffic
from pydevsync.testing._devices import enable_virtual_devices
from pydevsync.testing._timeline import timeline

__all__ = ["check_streams", "enable_virtual_devices", "faulty_pair", "timeline", "traffic"]

# A pickle names a function by its module, and only the public one is kept for good.
for _name in __all__:
    globals()[_name].__module__ = __name__
