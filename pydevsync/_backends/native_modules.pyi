# Gives the type checker a name for each native module. It does not exist at run time.
#
# The back ends are handed their module by loading.py, so they declare it by one of these names.
# They cannot write `from pydevsync import _cpu` themselves: import-linter knows no native modules,
# and would take that for an import of the whole package.

from pydevsync import _cpu, _cuda

__all__ = ["_cpu", "_cuda"]
