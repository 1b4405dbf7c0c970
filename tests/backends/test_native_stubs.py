"""The stub files name exactly what the native modules have."""

import ast
import importlib
import re
from pathlib import Path

import pytest

import pydevsync
from support import emulator

PACKAGE = Path(pydevsync.__file__).parent


def public(names):
    return {name for name in names if not name.startswith("_")}


def assert_declares(statements, owner):
    """Check the statements of a stub against the module or the class that they describe."""
    declared = []
    for statement in statements:
        if isinstance(statement, ast.AnnAssign):
            declared.append(statement.target.id)
        elif isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            declared.append(statement.name)
    assert public(declared) == public(vars(owner))

    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            assert_declares(statement.body, getattr(owner, statement.name))
        elif isinstance(statement, ast.FunctionDef):
            # pybind11 begins a docstring with the signature, whose parameters are arg0, arg1, ...
            signature = getattr(owner, statement.name).__doc__
            parameters = [each.arg for each in statement.args.posonlyargs if each.arg != "self"]
            assert len(re.findall(r"\barg\d+:", signature)) == len(parameters), statement.name


def read_stub(name):
    return ast.parse((PACKAGE / f"{name}.pyi").read_text()).body


def test_the_stub_of_the_cpu_module():
    assert_declares(read_stub("_cpu"), importlib.import_module("pydevsync._cpu"))


@pytest.mark.virtual
def test_the_stub_of_the_cuda_module():
    assert_declares(read_stub("_cuda"), emulator.module())
