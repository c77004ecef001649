"""Keeps the cache within its budget, however many processes write to it."""

import contextlib
import errno
import os
import shutil
import time
from pathlib import Path

from filelock import FileLock

ENTRY, UNFINISHED = ".pixels", ".pixels-unfinished"
KEEP_FREE = 2e9  # bytes of the disk, so that the cache never takes a checkpoint's room
BLOCK = 4096  # the least that a file takes of a disk
LOCK_SECONDS = 20
# Recent entries are never evicted. A dataset larger than the budget would otherwise evict each
# image just before its next use.
IDLE_SECONDS = {ENTRY: 24 * 3600, UNFINISHED: 600}


def reserve(file: Path, size: int, budget: float) -> None:
    """Creates `file` with `size` bytes, or raises OSError if there is no room for it."""
    folder = file.parent
    with FileLock(folder / "usage.lock", timeout=LOCK_SECONDS), open(_tally(folder), "a+") as tally:
        tally.seek(0)
        text = tally.read()
        used = int(text) if text.isdecimal() else None
        # The tally only grows, so count the files before giving up.
        if used is None or _shortage(folder, used, size, budget):
            used = _disk_usage(folder, evict=False)
        if _shortage(folder, used, size, budget):
            used = _disk_usage(folder, evict=True)
        shortage = _shortage(folder, used, size, budget)
        tally.truncate(0)
        tally.write(str(used if shortage else used + _on_disk(size)))
        if shortage:
            raise OSError(errno.ENOSPC, shortage)
        with file.open("wb") as stream:
            stream.truncate(size)


def _tally(folder: Path) -> Path:
    return folder / "usage.tally"


def _shortage(folder: Path, used: int, size: int, budget: float) -> str | None:
    if used + _on_disk(size) > budget:
        return f"its budget of {budget / 1e9:g} GB is used up"
    if shutil.disk_usage(folder).free < size + KEEP_FREE:
        return f"its disk has under {KEEP_FREE / 1e9:g} GB free"
    return None


def _on_disk(size: int) -> int:
    return size + -size % BLOCK


def _disk_usage(folder: Path, evict: bool) -> int:
    """The bytes that the entries take. With `evict`, it first deletes the idle ones."""
    total = 0
    for entry in os.scandir(folder):
        if idle_limit := IDLE_SECONDS.get(os.path.splitext(entry.name)[1]):
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                if evict and time.time() - status.st_mtime > idle_limit:
                    os.remove(entry)
                else:
                    total += _on_disk(status.st_size)
    return total
