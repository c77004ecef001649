"""Hashes the files that a config names."""

import contextlib
import hashlib
import itertools
import math
import os
import stat
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from ....failures import Failure
from ...system.atomic import replacing
from .stored import is_run_folder

MAX_FOLDERS, MAX_FILES, MAX_BYTES = 5000, 1000, 64_000_000  # of a sample
NOT_DATA = (".py", ".pyc", ".ipynb")
UNUSED_SECONDS = 30 * 24 * 3600  # after which a folder's remembered hashes are deleted
SETTLING_NANOSECONDS = 2 * 10**9  # a file can change again within one tick of a coarse clock
SIZE = 16  # of a hash, in bytes


def hash_contents(path: str) -> str | None:
    """Hashes the name and every byte of each file at or below `path`. None if there is no file."""
    root = os.path.expanduser(path)
    return _hash_all(root, {root + name: (name, status) for name, status in _walk(root, "", ())})


def hash_listed(paths: list[str]) -> str | None:
    """Hashes these files without their names, so that they can move."""
    files = {path: found for path in paths for found in _walk(path, "", ())}
    return _hash_all(paths[0], files) if files else None


def _hash_all(place: str, files: dict[str, tuple[str, os.stat_result]]) -> str | None:
    size = sum(status.st_size for _, status in files.values())
    total, paths = hashlib.sha256(), list(files)
    with contextlib.ExitStack() as stack:
        is_large = len(files) > MAX_FILES or size > MAX_BYTES
        earlier, current = stack.enter_context(_remembered(place)) if is_large else ({}, {})
        pool = stack.enter_context(ThreadPoolExecutor(8))
        for start in range(0, len(paths), MAX_FILES):
            stamps = {path: _stamp(files[path][1]) for path in paths[start : start + MAX_FILES]}
            hashes = pool.map(_hash_file, [path for path in stamps if stamps[path] not in earlier])
            for path, stamp in stamps.items():
                digest = earlier.get(stamp) or next(hashes)
                total.update(os.fsencode(files[path][0]) + b"\0" + digest)
                if stamp and digest:
                    current[stamp] = digest
    return total.hexdigest() if files else None


def hash_sample(path: str) -> str | None:
    """Hashes a folder's file names and a sample of its contents, as earlier releases did."""
    root = os.path.expanduser(path)
    names = [""] if os.path.isfile(root) else []
    for folder, folders, files in itertools.islice(os.walk(root, followlinks=True), MAX_FOLDERS):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        prefix = os.path.relpath(folder, root).replace(os.sep, "/")  # the same hash on Windows
        names += [f"/{prefix}/{name}" for name in sorted(files) if not name.startswith(".")]
    if not names:
        return None
    digest = hashlib.sha256(os.fsencode("\0".join(names)))
    sampled = names[:: math.ceil(len(names) / MAX_FILES)]
    for name in filter(os.path.isfile, (root + name for name in sampled)):  # a pipe would block
        with contextlib.suppress(OSError), open(name, "rb") as file:
            digest.update(b"%d " % os.path.getsize(name) + file.read(MAX_BYTES // len(sampled)))
    return digest.hexdigest()


def _walk(root: str, name: str, parents: tuple) -> Iterator[tuple[str, os.stat_result]]:
    """Yields each file's name below `root`, without hidden files, code and the folders of runs."""
    with contextlib.suppress(OSError):
        status = os.stat(root + name)
        place = status.st_dev, status.st_ino
        if stat.S_ISREG(status.st_mode):
            yield name, status
        elif place not in parents and not (name and is_run_folder(Path(root + name))):
            for entry in sorted(os.listdir(root + name)):
                if not entry.startswith(".") and not entry.endswith(NOT_DATA):
                    yield from _walk(root, f"{name}/{entry}", (*parents, place))


def _stamp(status: os.stat_result) -> bytes:
    """What changes when a file does. `cp -p` and rsync restore the mtime, but not the ctime."""
    if time.time_ns() - status.st_ctime_ns < SETTLING_NANOSECONDS:
        return b""
    facts = status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(repr(facts).encode()).digest()[:SIZE]


def _hash_file(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:  # the dataset says what is wrong
        return hashlib.file_digest(file, "sha256").digest()[:SIZE]
    return b""


@contextlib.contextmanager
def _remembered(root: str) -> Iterator[tuple[dict[bytes, bytes], dict[bytes, bytes]]]:
    """Yields the hashes of the last visit by their files' stamps, and a dict for today's.

    Processes take turns, so that only the first one reads the data.
    """
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(os.fsencode(os.path.realpath(root))).hexdigest()[:32]
    path, saved = Path(cache, "devicesafe", "fingerprints", name), b""
    current: dict[bytes, bytes] = {}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without a cache it is only slower
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), fallback_to_soft=False))
            saved = path.read_bytes()
        starts = range(0, len(saved), 2 * SIZE)
        yield {saved[at : at + SIZE]: saved[at + SIZE : at + 2 * SIZE] for at in starts}, current
        with contextlib.suppress(OSError, Failure):
            with replacing(path) as file:
                file.writelines(itertools.chain.from_iterable(current.items()))
            for other in path.parent.iterdir():
                if other.stem != name and time.time() - other.stat().st_mtime > UNUSED_SECONDS:
                    other.unlink()
