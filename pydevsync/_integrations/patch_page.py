"""Prints the table of patches as the page docs/patches.md."""

from collections.abc import Iterable

from pydevsync._integrations.patch_table import TABLE
from pydevsync._patches import Patch

_INTRODUCTION = """\
# Patches

Importing pydevsync changes nothing. `install()`, and with it `pydevsync run`, changes the
attributes below until `uninstall()`. Those of transformers change once it is imported.

- `auto_align` makes the first group for the whole process, and they do nothing on other threads.
  `DataParallel` enters `auto_align` for a step if the model has left a tensor on another device.
- A `DataParallel` that runs an `nn.SyncBatchNorm` patches that class's `forward` for the rest of
  the process, with or without `install()`. Layers that no wrapper has run go on to torch's.
- With `fuse_head`, the `forward` of each transformers class that takes labels is wrapped too.
- An attribute is restored only while it is still ours. If another library has wrapped ours, its
  patch stays, and ours passes each call on unchanged.
- If a later torch drops a target, that feature alone is disabled, with a `DeviceWarning`, and
  `pydevsync doctor` lists it. Nothing is said where that leaves no call to repair.

`python -m pydevsync._integrations.patch_page` prints this page from the package's own table.
"""


def _format_table(patches: Iterable[Patch]) -> list[str]:
    """Return the lines of a table, in which patches with one feature and reason share a row."""
    paths_by_row: dict[tuple[str, str], list[str]] = {}
    for patch in patches:
        paths_by_row.setdefault((patch.feature, patch.reason), []).append(f"`{patch.path}`")
    lines = ["| attributes | feature | reason |", "|---|---|---|"]
    for (feature, reason), paths in paths_by_row.items():
        lines.append(f"| {'<br>'.join(paths)} | {feature} | {reason} |")
    return lines


def page() -> str:
    """Return the page, in Markdown."""
    lines = [_INTRODUCTION]
    for heading, patches in TABLE.items():
        lines += [f"## {heading}", "", *_format_table(patches), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
