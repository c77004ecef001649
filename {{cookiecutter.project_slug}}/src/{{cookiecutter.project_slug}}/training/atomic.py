"""Writes a file so that a kill or a full disk leaves the old one whole."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import Failure


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    # Beside the target, since a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.partial")
    with reporting_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def reporting_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it
        if not isinstance(cause, OSError):
            raise
        raise Failure(f"cannot write {path}: {cause.strerror}.") from None
