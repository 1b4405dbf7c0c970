"""The folder that ``pydevsync run`` puts on the PYTHONPATH."""
