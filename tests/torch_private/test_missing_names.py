"""A private name that torch has dropped gives no wrong result, and stops only its own feature."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pydevsync
from pydevsync import _torch_private
from pydevsync._torch_private import table
from support.commands import run_python

PATHS = sorted({path for entry in table.TABLE for path in entry.paths})


def forget_lookups():
    for topic in _torch_private._TOPICS:
        for name, value in vars(topic).items():
            if getattr(value, "__module__", None) == topic.__name__:
                vars(_torch_private).pop(name, None)
    table.supports.cache_clear()


@contextlib.contextmanager
def hidden(path):
    """Hide a name from the table. torch uses most of them itself, so they cannot be deleted."""
    exists = table.exists
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "exists", lambda other: other != path and exists(other))
        forget_lookups()
        try:
            yield
        finally:
            forget_lookups()


def compare_losses(ours, device):
    weight = torch.randn(7, 5, device=device, requires_grad=True)
    features = torch.randn(4, 5, device=device)
    labels = torch.tensor([0, 6, -100, 2], device=device)
    expected = F.cross_entropy(F.linear(features, weight), labels)
    actual = ours(features, weight, labels)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, weight), torch.autograd.grad(expected, weight)
    )


def use_losses(devices):
    def loss_with(**options):
        return lambda features, weight, labels: pydevsync.cross_entropy(
            F.linear(features, weight), labels, **options
        )

    for inplace in (False, True, "forward"):
        compare_losses(loss_with(inplace=inplace), "cpu")
    compare_losses(loss_with(size_average=True), devices[0])
    compare_losses(pydevsync.linear_cross_entropy, "cpu")


def use_collectives(devices):
    tensor = torch.randn(4, 2, requires_grad=True)
    pieces = pydevsync.scatter({"x": pydevsync.migrate(tensor, devices[0])}, devices[:2])
    total = pydevsync.all_reduce(pieces)[1]["x"]
    total.sum().backward()
    torch.testing.assert_close(total.cpu(), tensor[:2] + tensor[2:])
    torch.testing.assert_close(tensor.grad, torch.ones(4, 2))


def use_data_parallel(devices):
    model = nn.Linear(3, 2).to(devices[0])
    batch = torch.randn(4, 3, device=devices[0])
    actual = pydevsync.DataParallel(model, devices[:2])(batch)
    expected = model(batch)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.sum(), model.weight),
        torch.autograd.grad(expected.sum(), model.weight),
    )


def use_alignment(devices):
    tensor = torch.ones(2, device=devices[0], requires_grad=True)
    with pydevsync.auto_align():
        (tensor * torch.full((2,), 3.0, device=devices[1])).sum().backward()
    assert tensor.grad.tolist() == [3.0, 3.0]


def use_install(devices):
    try:
        pydevsync.install()
        use_alignment(devices)
    finally:
        pydevsync.uninstall()


@pytest.mark.parametrize("path", PATHS)
def test_a_missing_name_changes_no_result_and_stops_only_its_feature(path, devices):
    entries = [entry for entry in table.TABLE if path in entry.paths]
    disabled = {feature for entry in entries for feature in entry.disables}
    programs = {
        use_losses: None,
        use_collectives: None,
        use_data_parallel: table.Feature.DATA_PARALLEL,
        use_alignment: table.Feature.ALIGNMENT,
        use_install: table.Feature.ALIGNMENT,
    }
    with hidden(path), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for program, feature in programs.items():
            try:
                program(devices)
            except RuntimeError as error:
                assert feature in disabled, error
                assert f"torch {torch.__version__} has no {path}" in str(error)
    assert _torch_private.function_modes() == []


def test_a_feature_that_is_left_out_warns_once():
    logits = torch.randn(3, 5, requires_grad=True) * 2
    before = logits.clone()
    with hidden("torch.Tensor._use_count"), pytest.warns(pydevsync.DeviceWarning) as caught:
        for _ in range(2):
            pydevsync.cross_entropy(logits, torch.tensor([0, 1, 2]), inplace="forward")
    (warning,) = caught
    assert f"torch {torch.__version__} has no torch.Tensor._use_count" in str(warning.message)
    assert torch.equal(logits, before)


def test_doctor_lists_a_name_that_torch_has_dropped(monkeypatch):
    monkeypatch.setattr("pydevsync._diagnostics.doctor.accelerators", list)
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    (finding,) = pydevsync.doctor().findings
    assert finding.code == "missing-torch-name"
    assert "torch.cpu._is_avx512_bf16_supported" in finding.cause


def test_a_name_that_an_instance_lacks_is_found_when_it_is_used(monkeypatch):
    monkeypatch.setattr(table, "_found_missing", set())
    module = nn.Identity()
    assert not _torch_private.has_backward_hooks(module)
    del module._backward_pre_hooks
    assert _torch_private.has_backward_hooks(module)
    (entry,) = table.incomplete_entries()
    assert entry.missing() == ["torch.nn.Module()._backward_pre_hooks"]


@pytest.mark.parametrize("name", ["is_zero_tensor", "is_wrapped_by_transform", "is_fake"])
def test_the_fallbacks_tell_tensors_apart_as_torch_does(name):
    (entry,) = [
        entry for entry in table.TABLE if entry.function and entry.function.__name__ == name
    ]
    offloaded = torch.ones(3)
    offloaded.untyped_storage().resize_(0)
    special = {
        "is_zero_tensor": lambda check: check(torch._efficientzerotensor(3)),
        "is_wrapped_by_transform": lambda check: torch.vmap(lambda x: x * check(x))(torch.ones(1)),
        "is_fake": lambda check: check(torch._subclasses.FakeTensorMode().from_tensor(offloaded)),
    }
    assert special[name](entry.fallback)
    for tensor in (torch.ones(3), torch.ones(0), torch.ones(3, device="meta"), offloaded):
        assert not entry.fallback(tensor)


@pytest.mark.slow
def test_a_first_use_can_be_compiled():
    def traced(tensor):
        return tensor + 1 if _torch_private.is_traced() else tensor

    forget_lookups()
    assert torch.compile(traced, backend="eager", fullgraph=True)(torch.zeros(1)).item() == 1


@pytest.mark.slow
def test_the_package_imports_and_computes_without_any_of_the_names():
    done = run_python(
        """
        import sys, types, torch

        class Hiding(types.ModuleType):
            "A module of torch that shows our package none of its private names."

            def __getattribute__(self, name):
                caller = sys._getframe(1).f_globals.get("__name__", "")
                if caller.startswith("pydevsync") and name[0] == "_" and name[1] != "_":
                    raise AttributeError(name)
                return super().__getattribute__(name)

        for name, module in list(sys.modules.items()):
            if name.split(".")[0] == "torch" and type(module) is types.ModuleType:
                module.__class__ = Hiding

        import pydevsync

        assert "torch._dynamo" not in sys.modules
        logits, labels = torch.randn(3, 5), torch.tensor([0, 1, 4])
        expected = torch.nn.functional.cross_entropy(logits, labels)
        torch.testing.assert_close(pydevsync.cross_entropy(logits, labels), expected)
        assert pydevsync.migrate([logits], "cpu", dtype=torch.float64)[0].dtype == torch.float64
        assert "has no torch._C._is_tracing" in str(pydevsync.doctor())
        """
    )
    assert done.returncode == 0, done.stderr
