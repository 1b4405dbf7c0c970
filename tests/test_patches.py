"""The table of patches: it is complete, each patch is undone, and a missing target is survived."""

import functools
import inspect
import sys
import threading
import types
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import transformers.modeling_utils
import transformers.trainer

import pydevsync
from pydevsync import _patches
from pydevsync._align import patches as align_patches
from pydevsync._integrations import patch_page, patch_table
from pydevsync._integrations.transformers import every_model, gathering
from pydevsync._patches import Patch
from pydevsync._pipeline import checkpoints
from support.paths import ROOT

LIBRARIES = ("torch", "threading", transformers.__name__, "accelerate")


@pytest.fixture(autouse=True)
def _uninstall():
    yield
    pydevsync.uninstall()


class Identity(NamedTuple):
    """What changes when an attribute is replaced, or a function's code is."""

    value: object
    code: types.CodeType | None


def identity(value):
    code = value.__code__ if type(value) is types.FunctionType else None
    return Identity(value, code)


def is_same(first, second):
    return first.value is second.value and first.code is second.code


def snapshot():
    """Return the identity of each function, class and method of the libraries."""
    identities = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in LIBRARIES or not isinstance(module, types.ModuleType):
            continue
        classes = [value for value in vars(module).values() if issubclass(type(value), type)]
        for owner in (module, *classes):
            for attribute, value in list(vars(owner).items()):
                if callable(value):
                    identities[id(owner), attribute] = identity(value)
    return identities


def differences(before, after):
    """Return the attributes that differ, of the owners that are there both times."""
    absent = Identity(None, None)
    owners = {owner for owner, _ in before} & {owner for owner, _ in after}
    changed = set()
    for key in before.keys() | after.keys():
        owner, _ = key
        if owner in owners and not is_same(before.get(key, absent), after.get(key, absent)):
            changed.add(key)
    return changed


def keys_of(patches):
    """Return the keys that these patches' targets have in a snapshot."""
    present = [patch for patch in patches if patch.applies and patch.find_owner() is not None]
    return {(id(patch.find_owner()), patch.name) for patch in present}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:pydevsync. the process group uses gloo")
def test_install_changes_what_the_table_lists_and_uninstall_restores_it(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    listed = keys_of(patch_table.PATCHES) - keys_of(checkpoints.PATCHES + gathering.PATCHES)
    before = snapshot()
    pydevsync.install(pipeline=True, fuse_head=True)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    during = snapshot()
    model_forwards = {(id(cls), "forward") for cls in every_model._seen_classes}
    pydevsync.uninstall()

    changed = differences(before, during)
    listed |= model_forwards & changed
    assert listed <= changed
    # A function whose code is replaced changes under each of its names.
    listed_values = {id(before[key].value) for key in listed if key in before}
    for key in changed - listed:
        _, name = key
        assert before[key].value is during[key].value, name
        assert id(before[key].value) in listed_values, name
    assert differences(before, snapshot()) == set()


@pytest.mark.slow
def test_auto_align_makes_only_its_own_patches():
    listed = keys_of(align_patches.PATCHES)
    before = snapshot()
    with pydevsync.auto_align():
        assert differences(before, snapshot()) == listed
    assert differences(before, snapshot()) == set()


def test_a_pipelines_patches_end_with_its_micro_batches():
    owners = [patch.find_owner() for patch in checkpoints.PATCHES if patch.applies]
    before = [dict(vars(owner)) for owner in owners]
    with checkpoints.patched():
        assert all(dict(vars(owner)) != old for owner, old in zip(owners, before, strict=True))
    assert [dict(vars(owner)) for owner in owners] == before


def test_this_torch_has_every_target():
    assert _patches.missing_targets(patch_table.PATCHES) == []


def test_every_old_cuda_tensor_type_is_listed():
    paths = {patch.path for patch in patch_table.PATCHES}
    cuda_types = [cls for cls in torch._tensor_classes if cls.is_cuda]
    assert {f"{cls.__module__}.{cls.__name__}" for cls in cuda_types} <= paths


def test_the_page_is_up_to_date():
    stored = ROOT / "docs" / "patches.md"
    command = "python -m pydevsync._integrations.patch_page > docs/patches.md"
    assert stored.read_text() == patch_page.page(), command


# The patches that install() applies at once, and whose targets must exist.
REQUIRED = [
    patch
    for heading, patches in patch_table.TABLE.items()
    for patch in patches
    if not patch.optional
    and "gloo" not in heading
    and patches not in (checkpoints.PATCHES, gathering.PATCHES)
]


@pytest.mark.parametrize("dropped", REQUIRED, ids=lambda patch: patch.path)
def test_a_missing_target_disables_its_own_feature_and_no_other(dropped, monkeypatch):
    def targets():
        return [identity(inspect.getattr_static(owner, patch.name)) for patch, owner in owners]

    owners = [(patch, patch.find_owner()) for patch in REQUIRED]
    before = targets()
    # torch uses most of the targets itself, so this one is only hidden.
    find_owner = Patch.find_owner
    monkeypatch.setattr(
        Patch, "find_owner", lambda patch: None if patch is dropped else find_owner(patch)
    )
    with pytest.warns(pydevsync.DeviceWarning) as caught:
        pydevsync.install(pipeline=True, fuse_head=True)

    (warning,) = caught
    assert f"has no {dropped.path}. This disables {dropped.feature}." in str(warning.message)
    for patch, old, new in zip(REQUIRED, before, targets(), strict=True):
        assert is_same(old, new) == (patch.feature == dropped.feature), patch.path


@pytest.mark.virtual
def test_doctor_lists_a_target_that_torch_has_dropped(devices, monkeypatch):
    monkeypatch.setattr("pydevsync._diagnostics.doctor.accelerators", list)
    monkeypatch.delattr(torch.nn, "SyncBatchNorm")
    (finding,) = pydevsync.doctor().findings
    assert finding.code == "missing-patch-target"
    assert f"torch {torch.__version__} has no torch.nn.SyncBatchNorm.forward" in finding.cause
    with pytest.warns(pydevsync.DeviceWarning, match="disables SyncBatchNorm on the CPU"):
        pydevsync.install()
    assert (torch.ones(2, device=devices[0]) + torch.ones(2)).tolist() == [2, 2]


def test_nothing_is_said_of_a_dropped_function_that_leaves_nothing_to_repair(monkeypatch):
    monkeypatch.delattr(torch.cuda, "ipc_collect")
    code = torch.cuda.synchronize.__code__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pydevsync.install()
    assert torch.cuda.synchronize.__code__ is not code


def test_a_patch_that_another_library_makes_inside_the_block_is_kept(monkeypatch):
    calls = []
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", start)  # so that it is restored in the end
    pydevsync.install()
    ours = threading.Thread.start

    def theirs(thread):
        calls.append("theirs")
        ours(thread)

    def work():
        calls.append(torch.overrides.has_torch_function((torch.ones(1),)))

    threading.Thread.start = theirs
    pydevsync.uninstall()
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert calls == ["theirs", False]


@pytest.mark.parametrize("method", [_patches.wrapped, _patches.wrapped_in_place])
def test_our_wrapper_does_nothing_once_it_is_only_held_by_another(method):
    owner = types.SimpleNamespace(double=lambda number: 2 * number)
    with method(owner, "double", lambda double, number: double(number) + 1):
        owner.double = functools.partial(owner.double)
        theirs = owner.double
        assert owner.double(3) == 7
    assert owner.double is theirs
    assert owner.double(3) == 6


def test_code_that_another_library_puts_into_a_function_is_kept():
    owner = types.SimpleNamespace(double=lambda number: 2 * number)
    with _patches.wrapped_in_place(owner, "double", lambda double, number: 0):
        owner.double.__code__ = (lambda number: number + number + 100).__code__
    assert owner.double(3) == 106
