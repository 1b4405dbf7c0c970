"""Runs calls that name a device which this machine lacks, or that need their tensor on the CPU.

The device that is used in place of a missing one is its *stand-in*: the CPU where there is no CUDA,
and for an index past the last device, that index modulo the number of devices.

``devices`` finds stand-ins, and ``operations`` has the function mode's repair of each call, with
the help of ``gpu_marks`` and ``generators``. ``log`` tells the user. The calls that no function
mode sees are patched in ``_integrations/missing``.
"""
