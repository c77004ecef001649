"""Writes files atomically, so that a kill or a full disk leaves the old version intact."""

import contextlib
import errno
import itertools
import os
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ...failures import Failure

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
RENAME_SECONDS = 5


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which replaces `path` once the block has succeeded."""
    # Beside the target, since a rename is atomic only within one file system.
    # A long name is hashed, so that the suffix does not take it past the file system's limit.
    name = os.fsencode(path.name)
    partial = path.with_name(f".{path.name if len(name) < 100 else zlib.crc32(name)}.partial")
    with reporting_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _rename_over(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _rename_over(source: Path, target: Path) -> None:
    """Renames, and retries briefly: Windows refuses while any program is reading either file."""
    deadline = time.monotonic() + RENAME_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except PermissionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def unused_name(path: Path) -> Path:
    """Returns the path with the first free number appended: metrics-1.csv, metrics-2.csv."""
    candidates = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


@contextlib.contextmanager
def reporting_os_errors(path: Path, only: tuple[int, ...] | None = None) -> Iterator[None]:
    """Turns an OSError into "cannot write PATH". `only` limits that to some error numbers."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        # torch.save and Lightning's loggers wrap the operating system's error in their own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or (only and cause.errno not in only):
            raise
        raise Failure(f"cannot write {path}: {cause.strerror or cause}.") from None


@contextlib.contextmanager
def reporting_a_full_disk(path: Path) -> Iterator[None]:
    """Reports a full disk in one line, and hides the traceback of TensorBoard's writer thread."""
    previous = threading.excepthook

    def excepthook(failure: threading.ExceptHookArgs) -> None:
        if getattr(failure.exc_value, "errno", None) not in NO_SPACE:
            previous(failure)

    threading.excepthook = excepthook
    try:
        with reporting_os_errors(path, only=NO_SPACE):
            yield
    finally:
        threading.excepthook = previous
