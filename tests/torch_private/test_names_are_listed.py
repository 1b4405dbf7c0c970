"""The table of torch's private names is complete, and its page is up to date."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import pydevsync
from pydevsync import _torch_private
from pydevsync._torch_private import table
from pydevsync._torch_private.__main__ import page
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


def private_names_of_common_objects():
    objects = (nn.Module(), torch.ones(1), torch.optim.Optimizer, torch.autograd.graph.Node)
    return {name for value in objects for name in dir(value) if is_private(name)}


LISTED = private_parts(PATHS)
KNOWN = LISTED | private_names_of_common_objects()


def names_defined_by(nodes):
    """Return the file's own functions and attributes, which may be named like torch's."""
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    return functions | {node.attr for node in attributes if is_set_on_self(node)}


def imports_from_torch(nodes):
    """Yield each name that an import from torch binds, with the dotted path that it imports."""
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        module = getattr(node, "module", None)
        for alias in node.names:
            path = f"{module}.{alias.name}" if module else alias.name
            if path.split(".")[0] == "torch":
                yield alias.asname or alias.name.split(".")[0], path


def unlisted_names(source):
    """Return the private names of torch that a file outside the table's package must not have.

    A string is allowed if the table lists it: it is a key or a pattern, and looks nothing up.
    """
    nodes = list(ast.walk(ast.parse(source)))
    foreign_names = KNOWN - names_defined_by(nodes)
    imports = list(imports_from_torch(nodes))
    imported_names = {name for name, _ in imports}
    unlisted = private_parts(path for _, path in imports)
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr in foreign_names or root_of(node) in imported_names:
                unlisted.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if node.value in KNOWN and node.value not in LISTED:
                unlisted.add(node.value)
            unlisted |= set(re.findall(r"aten::(_\w+)", node.value)) - LISTED
    return unlisted


@pytest.mark.slow
def test_no_private_name_is_used_outside_the_table():
    unlisted = {}
    for file in PACKAGE.rglob("*.py"):
        if file.relative_to(PACKAGE).parts[0] not in ("_torch_private", "testing"):
            unlisted[str(file)] = unlisted_names(file.read_text())
    assert {file: names for file, names in unlisted.items() if names} == {}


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
        "operator.name() == 'aten::_scaled_mm'",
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
    owner_path, _, name = path.partition("().")
    owner = inspect.unwrap(table._find(owner_path))
    assert name in inspect.getsource(inspect.getmodule(owner))


def test_the_page_is_up_to_date():
    stored = ROOT / "docs" / "torch_names.md"
    assert stored.read_text() == page(), "python -m pydevsync._torch_private > docs/torch_names.md"
