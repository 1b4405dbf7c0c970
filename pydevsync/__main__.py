"""Runs the ``pydevsync`` command as ``python -m pydevsync``."""

import sys

from pydevsync._cli import main

if __name__ == "__main__":
    sys.exit(main())
