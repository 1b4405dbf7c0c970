"""Prints the table as the page docs/torch_names.md."""

from pydevsync._torch_private.table import TABLE

_INTRODUCTION = """\
# Private names of torch

pydevsync uses these private names of torch, and looks each up when it is first needed. If a later
torch drops one, `import pydevsync` still works: the last column says what changes. A feature that
is disabled says so in an error or a `DeviceWarning` that names torch's version.

`pydevsync doctor` lists the names that are missing. A name after `()` belongs to an instance, so
it can be found missing only when it is used. `pydevsync.testing` is built against one torch, and
uses more names than these.

`python -m pydevsync._torch_private` prints this page from the table that the package uses.

| names | purpose | without them |
|---|---|---|
"""


def page() -> str:
    """Return the page, in Markdown."""
    rows = []
    for entry in TABLE:
        names = "<br>".join(f"`{path}`" for path in entry.paths)
        purpose = entry.purpose.replace("``", "`")
        rows.append(f"| {names} | {purpose} | {entry.consequence} |\n")
    return _INTRODUCTION + "".join(sorted(rows))


if __name__ == "__main__":
    print(page(), end="")
