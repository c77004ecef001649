"""Keeps the cache within its budget, however many processes write to it, and expires entries."""

import contextlib
import errno
import os
import shutil
import time
from pathlib import Path

from filelock import FileLock

ENTRY, UNFINISHED, CHECKED = ".pixels", ".pixels-unfinished", ".checked"
PRIVATE = 0o600
KEEP_FREE = 2e9  # bytes of the disk, so that the cache never takes a checkpoint's room
BLOCK = 4096  # the least that a file takes of a disk
LOCK_SECONDS = 20
DAY = 24 * 3600
# How long a file may lie unused: at all, and when its room is needed. Recent entries are never
# evicted. A dataset larger than the budget would otherwise evict each image just before its use.
EXPIRE_AFTER = {ENTRY: 7 * DAY, UNFINISHED: 600}
EVICT_AFTER = {ENTRY: DAY, UNFINISHED: 600}


def reserve(file: Path, size: int, budget: float) -> None:
    """Creates a private `file` of `size` bytes, or raises OSError if there is no room for it."""
    folder = file.parent
    with FileLock(folder / "usage.lock", timeout=LOCK_SECONDS), open(_tally(folder), "a+") as tally:
        tally.seek(0)
        text = tally.read()
        used = int(text) if text.isdecimal() else None
        # The tally only grows, so count the files before giving up.
        if used is None or _shortage(folder, used, size, budget):
            used = delete_idle(folder, EXPIRE_AFTER)
        if _shortage(folder, used, size, budget):
            used = delete_idle(folder, EVICT_AFTER)
        shortage = _shortage(folder, used, size, budget)
        tally.truncate(0)
        tally.write(str(used if shortage else used + _on_disk(size)))
        if shortage:
            raise OSError(errno.ENOSPC, shortage)
        file.unlink(missing_ok=True)  # a leftover would keep its own permissions
        file.touch(PRIVATE, exist_ok=False)
        os.truncate(file, size)


def delete_idle(folder: Path, limits: dict[str, int]) -> int:
    """Deletes the files that have been idle for too long. Returns the bytes that the rest take."""
    total = 0
    for entry in os.scandir(folder):
        stem, suffix = os.path.splitext(entry.path)
        if suffix in limits and entry.is_file(follow_symlinks=False):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # gone, or not ours
                status = entry.stat()
                if time.time() - status.st_mtime > limits[suffix]:
                    os.remove(entry)
                    os.remove(stem + CHECKED)
                else:
                    total += _on_disk(status.st_size)
                    if status.st_mode & 0o077:
                        os.chmod(entry, PRIVATE)
    return total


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
