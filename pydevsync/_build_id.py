"""Ties a native module to its sources, to catch a stale editable build.

setup.py runs this file before the package is installed, so it imports only the standard library.
"""

import hashlib
from pathlib import Path


def source_digest(csrc: Path, module: str) -> str:
    """Return a short hash of the sources of the ``"cpu"`` or ``"cuda"`` module."""
    digest = hashlib.sha256()
    for folder in ("common", module):
        for path in sorted((csrc / folder).iterdir()):
            if path.suffix in (".h", ".cpp", ".cu"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
