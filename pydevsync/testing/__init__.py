"""Virtual accelerators, for testing multi-device code on a machine that has none."""

from pydevsync.testing._devices import enable_virtual_devices

__all__ = ["enable_virtual_devices"]

enable_virtual_devices.__module__ = __name__  # so that a pickle holds the public name
