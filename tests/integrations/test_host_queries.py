"""What the repairs ask of the operating system. It must work on macOS too, which has no /proc."""

import os
from unittest import mock

import psutil
import pytest

from pydevsync._integrations import default_group
from pydevsync._integrations.missing import runtime

WORKER = ["python", "-c", "from multiprocessing.spawn import spawn_main"]
TRACKER = ["python", "-c", "from multiprocessing.resource_tracker import main"]


@pytest.mark.parametrize(
    ("cmdline_or_error", "is_sibling"),
    [
        pytest.param(WORKER, True, id="worker"),
        pytest.param(TRACKER, False, id="resource tracker"),
        pytest.param(psutil.NoSuchProcess(1), False, id="gone"),
        pytest.param(psutil.ZombieProcess(1), True, id="ended but not collected"),
        pytest.param(psutil.AccessDenied(1), True, id="unreadable"),
    ],
)
def test_which_other_child_of_the_parent_counts_as_a_worker(cmdline_or_error, is_sibling):
    this_process = mock.Mock(pid=os.getpid(), cmdline=lambda: WORKER)
    other_child = mock.Mock(pid=os.getpid() + 1, cmdline=mock.Mock(side_effect=[cmdline_or_error]))
    parent = mock.Mock(children=lambda: [this_process, other_child])
    with mock.patch.object(psutil, "Process", return_value=parent):
        assert default_group._has_sibling_processes() == is_sibling


def test_a_parent_that_cannot_be_asked_may_have_other_workers():
    with mock.patch.object(psutil, "Process", side_effect=psutil.AccessDenied(1)):
        assert default_group._has_sibling_processes()


def test_free_memory_is_known_without_the_sysconf_name_that_macos_lacks(monkeypatch):
    monkeypatch.delitem(os.sysconf_names, "SC_AVPHYS_PAGES", raising=False)
    free, total = runtime._host_memory_info()
    assert 0 < free < total
