"""Keeps decoded images in memory-mapped files, which all workers, ranks and runs share.

A crop then reads only its own rows. IMAGE_CACHE_DIR sets the folder, and IMAGE_CACHE_GB the
budget, where 0 turns the cache off. They describe the machine, so they are not in the config.

An entry holds the array's bytes, a JSON footer, and the footer's length.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import mmap
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from ...errors import InputError, warn
from .budget import ENTRY, LOCK_SECONDS, UNFINISHED, reserve
from .formats import file_and_page

DEFAULT_GB = 20
LIBRARIES = ("pillow", "tifffile", "imagecodecs", "pillow_heif", "av")


@dataclass
class Decoded:
    array: np.ndarray  # read-only
    facts: dict[str, Any]  # about the whole array, so that a crop need not read all of it


Decoder = Callable[[str, int], Decoded]


def load(decode: Decoder, path: str, max_pixels: int) -> Decoded:
    """Gives what `decode(path, max_pixels)` gives, from the cache if it is there."""
    cache = current_cache()
    return cache.load(decode, path, max_pixels) if cache else decode(path, max_pixels)


def current_cache() -> "Cache | None":
    return _open_cache(os.environ.get("IMAGE_CACHE_DIR"), os.environ.get("IMAGE_CACHE_GB"))


@functools.cache
def _open_cache(folder: str | None, gigabytes: str | None) -> "Cache | None":
    if gigabytes and not gigabytes.replace(".", "", 1).isdecimal():
        raise InputError(f"IMAGE_CACHE_GB must be a number such as 50, or 0, not {gigabytes}.")
    if not (budget := float(gigabytes or DEFAULT_GB) * 1e9):
        return None
    user = os.getuid() if hasattr(os, "getuid") else None  # Windows has a temp folder per user
    try:
        # The temp folder is a cluster node's own disk, where a home folder has a quota.
        default = os.path.join(tempfile.gettempdir(), f"image-cache-{user or 0}")
        path = Path(folder or default).expanduser().absolute()
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not folder and user is not None and path.lstat().st_uid != user:
            raise PermissionError(f"{path} belongs to another user")
    except OSError as error:
        warn(f"the image cache is off, so loading is slow: {error}. Set IMAGE_CACHE_DIR.")
        return None
    return Cache(path, budget)


class Cache:
    def __init__(self, folder: Path, budget: float) -> None:
        self.folder, self.budget = folder, budget
        self.version = _decoder_version()
        self.writable = True

    def load(self, decode: Decoder, path: str, max_pixels: int) -> Decoded:
        key = os.fsencode(f"{self.version} {decode.__name__} {os.path.abspath(path)}")
        name = hashlib.blake2b(key, digest_size=16).hexdigest()
        entry, stamp = f"{self.folder}{os.sep}{name}{ENTRY}", _stamp(path)
        if cached := _read(entry, stamp):
            return cached
        if stamp is None or not self.writable:
            return decode(path, max_pixels)
        with contextlib.ExitStack() as stack:
            try:  # if another process is decoding the image, wait for its result
                lock = FileLock(self.folder / f"{name[:2]}.lock")
                stack.enter_context(lock.acquire(LOCK_SECONDS, poll_interval=0.005))
            except OSError as error:
                self._stop_writing(error)
            if cached := _read(entry, stamp):
                return cached
            _wait_for_next_tick(stamp)
            decoded = decode(path, max_pixels)
            if self.writable and _stamp(path) == stamp:
                self._write(Path(entry), decoded, stamp)
            return decoded

    def _write(self, entry: Path, decoded: Decoded, stamp: list[int]) -> None:
        """Renames a finished file into place, so that a kill never leaves half an entry."""
        array = np.ascontiguousarray(decoded.array)
        footer = json.dumps([stamp, array.dtype.str, array.shape, decoded.facts]).encode()
        footer += len(footer).to_bytes(4)
        unfinished = entry.with_suffix(UNFINISHED)
        try:
            reserve(unfinished, array.nbytes + len(footer), self.budget)
            with unfinished.open("r+b") as file:
                file.write(array.data)
                if array.nbytes > 1e6:  # so that after a power cut, a footer implies its pixels
                    os.fsync(file.fileno())
                file.write(footer)
            unfinished.replace(entry)
        except OSError as error:
            with contextlib.suppress(OSError):
                unfinished.unlink()
            self._stop_writing(error)

    def _stop_writing(self, error: OSError) -> None:
        self.writable = False
        reason = "another process holds its lock" if isinstance(error, Timeout) else error.strerror
        warn(
            f"the image cache in {self.folder} takes no more images ({reason}), so the others are "
            "decoded for each sample. Set IMAGE_CACHE_GB or IMAGE_CACHE_DIR, or delete the folder."
        )


def _read(entry: str, stamp: list[int] | None) -> Decoded | None:
    """None if the entry is missing, cut short, or from an earlier version of the file."""
    try:
        with open(entry, "rb", buffering=0) as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            last_used = os.fstat(file.fileno()).st_mtime
        end = len(mapped) - 4 - int.from_bytes(mapped[-4:])
        stored_stamp, dtype, shape, facts = json.loads(mapped[max(end, 0) : -4].decode())
        array = np.frombuffer(memoryview(mapped)[:end], dtype).reshape(shape)
    except (OSError, ValueError, TypeError):
        return None
    if stored_stamp != stamp:
        return None
    if time.time() - last_used > 3600:  # the budget evicts by this time
        with contextlib.suppress(OSError):
            os.utime(entry)
    return Decoded(array, facts)


def _stamp(path: str) -> list[int] | None:
    """What changes when a file does. `cp -p` and rsync restore the mtime, but not the ctime."""
    try:
        status = os.stat(file_and_page(path)[0])
    except OSError:
        return None  # the decoder says what is wrong
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def _wait_for_next_tick(stamp: list[int]) -> None:
    """A file could change again unnoticed within one tick of its file system's clock."""
    changed = max(stamp[2:])
    tick = 2 if changed % 10**9 == 0 else 0.02
    if 0 <= (age := time.time() - changed / 1e9) < tick:
        time.sleep(tick - age)


def _decoder_version() -> str:
    """Changes when this folder's code is edited or a library is upgraded, as pixels may."""
    digest = hashlib.blake2b(digest_size=8)
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for library in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(importlib.metadata.version(library).encode())
    return digest.hexdigest()
