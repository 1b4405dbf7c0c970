"""Notices child processes that fail, and ends what a failed job has left running.

    watch.py          sets up the reports in a process; start reading there
    exceptions.py     a child reports its own uncaught exception
    signals.py        a parent reports a child that was killed, with poller.py and status.py
    job.py            prints a report, and under ``--fail-fast`` ends the job
    descendants.py    finds and kills processes, for job.py and for ``launch``

``pydevsync run`` loads this package into every Python process, under another name and without
torch. So its files import each other by relative names, and import little when they are loaded.
"""
