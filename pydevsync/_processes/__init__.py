"""Notices child processes that fail, and ends what a failed job has left running.

``pydevsync run`` loads this package into every Python process, under another name and without
torch. So its files import each other by relative names, and import little when they are loaded.
"""
