"""Alignment: runs torch calls whose operands are on different devices.

Such a call is *mixed*. To *repair* it is to copy its operands to one device, run it there, and copy
back what it writes. Read the modules in this order:

- ``context``: the public ``auto_align``, whose options make a ``policy``.
- ``mode``: the function mode that sees each call, and picks out the mixed ones.
- ``repair``: runs one mixed call. ``calls`` tells it what the call reads and writes,
  ``device_choice`` picks the device, ``meta`` handles meta tensors, and ``moves`` logs the copies.
- ``transfers``: keeps the program's own copies away from faulty links between devices.
- ``patches`` and ``attention``: what a function mode alone would miss or break.
- ``missing``: the mode's second job, which is calls that name a device that this machine lacks.
"""
