"""The parts of check_gpu.py.

``stages``, ``runner``, ``summary`` and ``report`` run in its own process, and import neither torch
nor the project. The other modules are programs that its stages start.
"""
