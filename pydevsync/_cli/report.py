"""What ``pydevsync run`` says at exit about the repairs that it made."""

import os
import sys

from pydevsync._integrations import installation

_LINES_SHOWN = 20


def report_repairs(process: int) -> None:
    moves = installation.ledger.moves()
    if not moves or process != os.getpid():
        return
    lines = [f"  {move}" for move in moves[:_LINES_SHOWN]]
    lines += [f"  and {len(moves) - _LINES_SHOWN} more"] * (len(moves) > _LINES_SHOWN)
    print(
        f"pydevsync: process {process} moved tensors between devices at these lines:",
        *lines,
        "To save the copies, create those tensors on the second device, or move them there once.",
        sep="\n",
        file=sys.stderr,
    )
