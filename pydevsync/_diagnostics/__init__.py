"""Reports on the installation, the devices and a model.

``doctor.py`` says how things are set up and what is wrong with that, with ``models.py`` for the
part about a model. ``selftest/`` runs our code on this machine's devices, and checks the results.
"""
