"""Keeps decoded images in memory-mapped files, which a user's workers, ranks and runs share.

A crop then reads only its own rows. IMAGE_CACHE_DIR sets the folder, and IMAGE_CACHE_GB the
budget, where 0 turns the cache off. They describe the machine, so they are not in the config.

An entry holds the array's bytes, a JSON footer, the footer's length, and a CRC of all three.
"""

import contextlib
import errno
import functools
import hashlib
import importlib.metadata
import json
import mmap
import os
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from ...failures import InputError, warn
from .budget import (
    CHECKED,
    ENTRY,
    EXPIRE_AFTER,
    LOCK_SECONDS,
    PRIVATE,
    UNFINISHED,
    delete_idle,
    reserve,
)
from .formats import file_and_page, pages_of
from .raster import version_of

DEFAULT_GB = 20
HOUR = 3600
SMALL_ENTRY = 32_000  # bytes. Up to here, the CRC costs no more than opening the file
GIF_MISSES = 16  # after this many, all of a GIF's frames are cached in one pass
USER = os.getuid() if hasattr(os, "getuid") else 0  # Windows gives every file the owner 0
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
    try:
        # The temp folder is a cluster node's own disk, where a home folder has a quota.
        path = Path(folder or tempfile.gettempdir()).expanduser().absolute()
        if not folder or (path.exists() and path.stat().st_uid != USER):
            path /= f"image-cache-{USER}"
        _make_folder(path)
        delete_idle(path, EXPIRE_AFTER)
    except OSError as error:
        warn(f"the image cache is off, so loading is slow: {error}. Set IMAGE_CACHE_DIR.")
        return None
    return Cache(path, budget)


def _make_folder(path: Path) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.stat().st_uid != USER or path.lstat().st_uid not in (USER, 0):
        raise PermissionError(errno.EACCES, f"{path} belongs to another user")


class Cache:
    def __init__(self, folder: Path, budget: float) -> None:
        self.folder, self.budget = folder, budget
        self.version = _decoder_version()
        self.writable = True
        self.gif_misses: Counter[tuple[Decoder, str]] = Counter()

    def load(self, decode: Decoder, path: str, max_pixels: int) -> Decoded:
        key = os.fsencode(f"{self.version} {decode.__name__} {max_pixels} {os.path.abspath(path)}")
        name = hashlib.blake2b(key, digest_size=16).hexdigest()
        entry, stamp = f"{self.folder}{os.sep}{name}{ENTRY}", _stamp(path)
        if cached := _read(entry, stamp):
            return cached
        if stamp is None or not self.writable:
            return decode(path, max_pixels)
        self._load_whole_gif(decode, file_and_page(path)[0], max_pixels)
        with contextlib.ExitStack() as stack:
            try:  # if another process is decoding the image, wait for its result
                _make_folder(self.folder)  # it may have been deleted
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

    def _load_whole_gif(self, decode: Decoder, file: str, max_pixels: int) -> None:
        """A GIF has no key frames, so each shuffled sample would decode it from its start."""
        if file.lower().endswith(".gif"):
            self.gif_misses[decode, file] += 1
            if self.gif_misses[decode, file] == GIF_MISSES:
                with contextlib.suppress(InputError):  # raised when that frame is asked for
                    for page in pages_of(file):
                        self.load(decode, page, max_pixels)

    def _write(self, entry: Path, decoded: Decoded, stamp: list[int]) -> None:
        """Renames a finished file into place, so that a kill never leaves half an entry."""
        array = np.ascontiguousarray(decoded.array)
        footer = json.dumps([stamp, array.dtype.str, array.shape, decoded.facts]).encode()
        footer += len(footer).to_bytes(4)
        footer += _crc(str(entry), array.data, footer)
        unfinished = entry.with_suffix(UNFINISHED)
        try:
            reserve(unfinished, array.nbytes + len(footer), self.budget)
            with unfinished.open("r+b") as file:
                file.write(array.data)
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
    """None if the entry is missing, damaged, another user's, or from an earlier file."""
    try:
        with open(entry, "rb", buffering=0) as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            status = os.fstat(file.fileno())
    except (OSError, ValueError):
        return None
    if status.st_uid != USER or not _is_intact(entry, content, status):
        return None
    end = len(content) - 8 - int.from_bytes(content[-8:-4])
    try:
        stored_stamp, dtype, shape, facts = json.loads(str(content[end:-8], "utf-8"))
        array = np.frombuffer(content[:end], dtype).reshape(shape)
    except (ValueError, TypeError):  # the disk has failed since the last check
        return None
    if stored_stamp != stamp:
        return None
    if time.time() - status.st_mtime > HOUR:  # entries expire by this time
        with contextlib.suppress(OSError):
            os.utime(entry)
    return Decoded(array, facts)


def _is_intact(entry: str, content: memoryview, status: os.stat_result) -> bool:
    """Checks the CRC. For a large entry that costs many crops, so an empty file dates the check.

    It holds for all processes until the entry is written to, the machine restarts, as after a
    power cut, or an hour has passed.
    """
    is_large, marker = len(content) > SMALL_ENTRY, entry.removesuffix(ENTRY) + CHECKED
    if is_large:
        with contextlib.suppress(OSError):
            checked, uptime = os.stat(marker).st_mtime, time.monotonic()
            if checked > max(status.st_mtime, status.st_ctime, time.time() - min(HOUR, uptime)):
                return True
    if _crc(entry, content[:-4]) != content[-4:]:
        return False
    if is_large:
        with contextlib.suppress(OSError):
            Path(marker).touch(PRIVATE)
    return True


def _crc(entry: str, *parts: bytes | memoryview) -> bytes:
    """Covers the entry's name too, so that one entry cannot pass for another."""
    crc = zlib.crc32(os.path.basename(entry).encode())
    for part in parts:
        crc = zlib.crc32(part, crc)
    return crc.to_bytes(4)


def _stamp(path: str) -> list[int] | None:
    try:
        return list(version_of(file_and_page(path)[0]))
    except OSError:
        return None  # the decoder says what is wrong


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
