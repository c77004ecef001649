"""Watches a whole run: every process reports to one monitor, which compares the ranks.

A detector has up to two parts. Its probe runs in each process, listens to the simulator's events
and sends short messages. Its judge runs in the monitor, and compares the ranks' messages.

This folder holds what every detector builds on, and imports none of them. In a process, that is
`link.py` and `hooks.py`. `monitor.py` is the server, and `run.py` what its judges know.

`command.py` starts a run as `setup.py` describes it: by `forked.py`, through `torchrun.py`, on
`nodes.py`, and with its own view of the `files/`. `report.py` and `usage.py` show the result.
"""
