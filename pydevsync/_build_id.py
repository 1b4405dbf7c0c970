"""Ties a native module to its sources, to catch a stale editable build. setup.py runs this file."""

import hashlib
from pathlib import Path


def source_digest(csrc: Path, module: str) -> str:
    digest = hashlib.sha256()
    for folder in ("common", module):
        for path in sorted((csrc / folder).iterdir()):
            if path.suffix in (".h", ".cpp", ".cu"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
