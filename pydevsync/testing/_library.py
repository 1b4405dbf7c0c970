"""Compiles and loads the C++ half of the virtual devices."""

import ctypes
import functools
import os
import re
from pathlib import Path
from unittest import mock

import ninja
import torch


@functools.cache
def library() -> ctypes.CDLL:
    """Load the library. The first call for each torch version compiles it, in about a minute."""
    from torch.utils import cpp_extension  # slow, since it imports setuptools

    name = "pydevsync_virtual_" + re.sub(r"\W", "_", torch.__version__)
    sources = sorted(str(path) for path in Path(__file__).with_name("csrc").glob("*.cpp"))
    # torch looks for ninja on the PATH, which lacks it when the environment is not activated.
    with mock.patch.dict(os.environ, PATH=os.pathsep.join([ninja.BIN_DIR, *os.get_exec_path()])):
        path = cpp_extension.load(
            name, sources, extra_cflags=["-O1", "-std=c++20"], is_python_module=False
        )
    loaded = ctypes.CDLL(path)
    loaded.pds_machine.restype = ctypes.c_void_p
    loaded.pds_stop_checking.restype = ctypes.c_char_p
    return loaded
