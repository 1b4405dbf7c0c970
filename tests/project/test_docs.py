"""The documentation's examples run, its links lead somewhere, and it names all that is public."""

import importlib
import re
from pathlib import Path

import pytest

from support.commands import run_python
from support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.virtual
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page):
    done = run_python("\n".join(examples(page)))
    assert done.returncode == 0, done.stderr


def anchors(page):
    """Return the names by which links can lead to the headings of a page."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            assert anchor in anchors(target), link


def test_every_public_name_and_setting_is_documented():
    api, settings = ((ROOT / "docs" / name).read_text() for name in ("api.md", "settings.md"))
    for module in ("pydevsync", "pydevsync.comm", "pydevsync.distributed", "pydevsync.testing"):
        for name in importlib.import_module(module).__all__:
            assert re.search(rf"[`.]{name}[`(]", api), name
    source = Path(importlib.import_module("pydevsync._settings").__file__).read_text()
    assert all(name in settings for name in re.findall(r"PYDEVSYNC_\w+", source))
