"""Finds the functions of torch's stable C interface.

The native modules are not linked against torch, so they are handed the addresses of the few
functions that they call.
"""

import ctypes
import functools

from pydevsync import _torch_private


@functools.cache
def library() -> ctypes.CDLL:
    """Return the shared library that exports the interface."""
    return ctypes.CDLL(_torch_private.library_path())


def address_of(name: str) -> int:
    """Return the address of the exported function with this name."""
    address = ctypes.cast(library()[name], ctypes.c_void_p).value
    assert address is not None
    return address
