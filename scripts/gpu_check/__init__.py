"""The parts of check_gpu.py, which runs a list of *stages*, such as the build or the tests.

Start with ``stages``, which says what each one runs. ``runner`` runs them, ``summary`` records
them and ``report`` prints them. Those four run in the command's own process, and import neither
torch nor the project. The other modules are programs that the stages start.
"""
