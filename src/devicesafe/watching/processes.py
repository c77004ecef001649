"""Kills processes together with their descendants."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path


def kill_process_trees(roots: Iterable[int]) -> None:
    """Kills parents first, so that no launcher restarts a rank or reports its death."""
    if sys.platform == "win32":
        for pid in roots:
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True)
        return
    suspended: list[int] = []
    found = list(dict.fromkeys(roots))
    while found:  # suspend first, so that none starts a new child or sees another die
        _signal(found, signal.SIGSTOP)
        suspended += found
        found = [
            pid
            for pid, parent in _parents().items()
            if parent in suspended and pid not in suspended
        ]
    _signal(suspended, signal.SIGKILL)
    deadline = time.monotonic() + 5
    while suspended and _parents().keys() & suspended and time.monotonic() < deadline:
        time.sleep(0.01)


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _parents() -> dict[int, int]:
    """Maps the id of each live process to that of its parent."""
    rows = []
    if sys.platform == "linux":  # a container may lack ps
        for file in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                fields = (file / "stat").read_bytes().rpartition(b")")[2].decode().split()
                rows.append([file.name, *fields[:2]])
    else:
        listing = subprocess.check_output(["ps", "-A", "-o", "pid=,state=,ppid="], text=True)
        rows = [line.split() for line in listing.splitlines()]
    return {int(row[0]): int(row[2]) for row in rows if row[2:] and not row[1].startswith("Z")}
