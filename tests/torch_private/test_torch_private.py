"""The table of torch's private names: it is complete, and no missing name gives a wrong result."""

import ast
import contextlib
import inspect
import re
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pydevsync
from pydevsync import _torch_private
from pydevsync._torch_private import table
from pydevsync._torch_private.__main__ import page
from support.commands import run_python
from support.paths import ROOT

PACKAGE = Path(pydevsync.__file__).parent
PATHS = sorted({path for entry in table.TABLE for path in entry.paths})


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def private_parts(paths):
    return {part for path in paths for part in re.findall(r"\w+", path) if is_private(part)}


def private_attributes(tree):
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    return {node.attr for node in nodes if is_private(node.attr)}


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def is_set_on_self(attribute):
    return isinstance(attribute.ctx, ast.Store) and root_of(attribute) == "self"


def unlisted_names(source):
    """Return the private names of torch that a file outside the table's package must not have.

    A string is allowed if the table lists it: it is a key or a pattern, and looks nothing up.
    """
    listed = private_parts(PATHS)
    objects = (nn.Module(), torch.ones(1), torch.optim.Optimizer, torch.autograd.graph.Node)
    known = listed | {name for value in objects for name in dir(value) if is_private(name)}
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_set_on_self(node):
            own.add(node.attr)
    found = set()
    from_torch = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if path.split(".")[0] == "torch":
                    from_torch.add(alias.asname or alias.name.split(".")[0])
                    found |= private_parts([path])
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr in known - own or root_of(node) in from_torch:
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and node.value in known - listed:
            found.add(node.value)
    return found


def test_no_private_name_is_used_outside_the_table():
    found = {}
    for file in PACKAGE.rglob("*.py"):
        if file.relative_to(PACKAGE).parts[0] not in ("_torch_private", "testing"):
            found[str(file)] = unlisted_names(file.read_text())
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch._C._something_new()",
        "import torch.nn.functional as F\nF._threshold",
        "from torch.utils import _pytree",
        "from torch._dynamo import config",
        "tensor._version",
        "self._forward_hooks",
        "vars(module)['_non_persistent_buffers_set']",
    ],
)
def test_a_planted_name_is_found(source):
    assert unlisted_names(source)


def test_each_function_declares_the_names_that_it_uses():
    declared = {entry.function: private_parts(entry.paths) for entry in table.TABLE}
    for topic in _torch_private._TOPICS:
        for function in vars(topic).values():
            if inspect.isfunction(function) and function.__module__ == topic.__name__:
                used = private_attributes(ast.parse(textwrap.dedent(inspect.getsource(function))))
                assert used <= declared.get(function, set()), function.__name__


def test_each_entry_has_a_purpose_and_a_fallback():
    for entry in table.TABLE:
        assert entry.purpose.endswith("."), entry.paths
        assert bool(entry.effect) != bool(entry.disables), entry.paths
        if entry.function is not None:
            assert bool(entry.effect) == (entry.fallback is not None), entry.paths


def test_this_torch_has_every_name():
    assert table.incomplete_entries() == []


@pytest.mark.parametrize("path", [path for path in PATHS if "()" in path])
def test_torch_mentions_the_names_of_instances(path):
    owner, _, name = path.partition("().")
    owner = inspect.unwrap(table._find(owner))
    assert name in inspect.getsource(inspect.getmodule(owner))


def test_the_page_is_up_to_date():
    stored = ROOT / "docs" / "torch_names.md"
    assert stored.read_text() == page(), "python -m pydevsync._torch_private > docs/torch_names.md"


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
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in (actual, expected)))


def use_losses(devices):
    def loss_with(**options):
        return lambda x, w, y: pydevsync.cross_entropy(F.linear(x, w), y, **options)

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
    outputs = pydevsync.DataParallel(model, devices[:2])(batch), model(batch)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), model.weight) for y in outputs))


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
    (entry,) = [e for e in table.TABLE if e.function and e.function.__name__ == name]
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


def test_a_first_use_can_be_compiled():
    def traced(tensor):
        return tensor + 1 if _torch_private.is_traced() else tensor

    forget_lookups()
    assert torch.compile(traced, backend="eager", fullgraph=True)(torch.zeros(1)).item() == 1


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
