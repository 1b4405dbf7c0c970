"""How the library of the virtual devices is found and loaded, also on systems unlike this one."""

import ctypes
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from pydevsync.testing import _library

load_without_cache = _library.load.__wrapped__


@pytest.fixture
def torch_libraries(tmp_path, monkeypatch):
    """The empty lib folder of a made-up torch, whose virtual devices count as compiled."""
    monkeypatch.setattr(_library, "_torch_folder", lambda: tmp_path)
    monkeypatch.setattr(_library, "build", lambda device_type: tmp_path / "devices.so")
    (tmp_path / "lib").mkdir()
    return tmp_path / "lib"


def names_loaded(platform):
    with mock.patch.object(sys, "platform", platform), mock.patch.object(ctypes, "CDLL") as load:
        load_without_cache("virt")
    return [Path(call.args[0]).name for call in load.call_args_list]


@pytest.mark.parametrize(("platform", "core"), [("linux", "libc10.so"), ("darwin", "libc10.dylib")])
def test_torchs_core_is_loaded_first(torch_libraries, platform, core):
    (torch_libraries / core).touch()
    assert names_loaded(platform) == [core, "devices.so"]


def test_a_torch_that_uses_the_systems_libraries_needs_none_of_its_own(torch_libraries):
    assert names_loaded("linux") == ["devices.so"]


def test_a_library_that_does_not_load_is_explained(torch_libraries):
    (torch_libraries.parent / "devices.so").write_text("not a library")
    with pytest.raises(RuntimeError, match=r"do not load: .*Delete .*devices\.so"):
        load_without_cache("virt")


def test_each_processor_has_its_own_library_in_a_shared_cache(monkeypatch):
    def cached_path_on(machine):
        monkeypatch.setattr(os, "uname", lambda: types.SimpleNamespace(machine=machine))
        return _library._cached_path("virt")

    assert cached_path_on("x86_64") != cached_path_on("aarch64")
