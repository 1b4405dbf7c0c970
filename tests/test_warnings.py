"""Every warning of the package is a DeviceWarning, and the older filters still take it."""

import ast
import warnings
from pathlib import Path

import pytest
import torch

import pydevsync

PACKAGE = Path(pydevsync.__file__).parent


def other_warnings(source):
    """Return the lines that warn with a class that is not ours, or import what could hide that."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("warnings.warn"):
            by_position = node.args[1:2]
            by_keyword = [keyword.value for keyword in node.keywords if keyword.arg == "category"]
            classes = [ast.unparse(value).split(".")[-1] for value in by_position + by_keyword]
            if classes not in (["DeviceWarning"], ["DeviceFutureWarning"]):
                lines.append(node.lineno)
        elif isinstance(node, ast.ImportFrom) and node.module == "warnings":
            lines.append(node.lineno)
    return lines


@pytest.mark.slow
def test_no_other_class_is_used():
    offenders = []
    for file in PACKAGE.rglob("*.py"):
        offenders += [f"{file}:{line}" for line in other_warnings(file.read_text())]
    assert offenders == []


@pytest.mark.parametrize(
    "source",
    ["warnings.warn('x')", "warnings.warn('x', category=UserWarning)", "from warnings import warn"],
)
def test_a_planted_warning_is_found(source):
    assert other_warnings(source) == [1]


@pytest.mark.parametrize(
    "category", [pydevsync.DeviceWarning, FutureWarning, RuntimeWarning, UserWarning]
)
def test_each_filter_takes_the_deprecation_that_torch_gives(category):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", category)
        with pytest.raises(pydevsync.DeviceWarning, match="Using -1"):
            pydevsync.comm.gather([torch.ones(1)], destination=-1)
