"""Prints the table of patches as the page docs/patches.md."""

from collections.abc import Iterable

from pydevsync._integrations.patch_table import TABLE
from pydevsync._patches import Patch

_INTRODUCTION = """\
# Patches

Importing pydevsync changes nothing. Each heading below says when its attributes are patched. Most
name an option of `install()`, and so of `pydevsync run`, whose patches last until `uninstall()`.
Those of transformers and accelerate are applied once the program imports that library.

- `auto_align` patches the first group for the whole process, but the patches do nothing on a
  thread that is not aligned.
- `DataParallel` enters `auto_align` for a step if the model keeps a tensor on another device, if
  an integer vector among the inputs stays on the CPU, or, under torch's name, if the model is
  spread over devices.
- A `DataParallel` that runs an `nn.SyncBatchNorm` patches that class's `forward` for the rest of
  the process, with or without `install()`. Layers that no wrapper has run go on to torch's.
- With `fuse_head`, the `forward` of each transformers class that takes labels is wrapped too.
- Lazy logits that must be built before an optimizer's step register one global hook for that, for
  the rest of the process.
- `pydevsync run` also wraps `os.kill`, `os.killpg` and parts of `multiprocessing`, to report failed
  children. `--virtual-gpus` replaces much of `torch.cuda`. `uninstall()` undoes neither.
- An attribute is restored only while it is still ours. If another library has wrapped ours, its
  patch stays, and ours passes each call on unchanged.
- If a later version of a library drops an attribute, that feature alone is disabled, with a
  `DeviceWarning`, and `pydevsync doctor` lists it. There is no warning if no call is left to
  repair, as when a function such as `torch.cuda.ipc_collect` is dropped.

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
