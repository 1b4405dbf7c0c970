"""The version of the package, which the build and the command read without importing torch."""

__version__ = "0.2.0"
