"""AfterImport, and the patches that wait for a library's import."""

import importlib
import sys

import pytest

from pydevsync._import_hook import AfterImport
from pydevsync._patches import Patch, applied

NAME = "a_library_for_the_import_hook"
PATCH = Patch(
    owner=NAME,
    name="double",
    reason="It is a test.",
    feature="adding one",
    value=lambda double, number: double(number) + 1,
)


@pytest.fixture(autouse=True)
def _library(tmp_path, monkeypatch):
    """Make the library importable, and check in the end that no hook is left."""
    (tmp_path / f"{NAME}.py").write_text("def double(number):\n    return 2 * number\n")
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    yield
    sys.modules.pop(NAME, None)
    assert sys.meta_path == finders


def test_the_two_callbacks_run_once_around_the_modules_code():
    has_run = []

    def record(*_):
        has_run.append(hasattr(sys.modules[NAME], "double"))

    AfterImport(NAME, record, prepare=record)
    assert has_run == []
    importlib.reload(importlib.import_module(NAME))
    assert has_run == [False, True]


def test_a_module_that_is_there_is_passed_at_once():
    module = importlib.import_module(NAME)
    passed = []
    AfterImport(NAME, passed.append)
    assert passed == [module]


def test_a_patch_waits_for_its_library_and_ends_with_its_block():
    with applied([PATCH]):
        assert NAME not in sys.modules
        library = importlib.import_module(NAME)
        assert library.double(3) == 7
    assert library.double(3) == 6


def test_a_library_that_is_imported_after_the_block_is_left_alone():
    with applied([PATCH]):
        pass
    assert importlib.import_module(NAME).double(3) == 6
