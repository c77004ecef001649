"""Locks a run folder against a second live run. A killed run does not leave it locked."""

import errno
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from ....failures import InputError

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on some mounts of Lustre and NFS
LEASE_SECONDS = 30


class FolderTaken(InputError):
    """The folder belongs to a live run, or to a different experiment."""


def lock_folder(folder: Path) -> BaseFileLock:
    """Makes the folder and returns its lock, which the caller releases."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return _acquire(folder)
    except Timeout:
        raise FolderTaken(f"{folder} is in use by a live run: set another run_dir.") from None
    except OSError as error:
        raise InputError(f"cannot use run_dir={folder}: {error.strerror}.") from None


def _acquire(folder: Path) -> BaseFileLock:
    """Takes an OS file lock, or a renewed lease where the file system has no locks.

    Both end when their process is killed: the lock at once, and the lease after LEASE_SECONDS.
    """
    lock: BaseFileLock = FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        lock.acquire(timeout=2)
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        lock = SoftFileLease(folder / ".lease", lease_duration=LEASE_SECONDS)
        lock.acquire(timeout=LEASE_SECONDS + 5)
    return lock
