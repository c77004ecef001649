"""One run's copy-on-write view of the file system.

What the run writes goes to `files/` in its scratch folder, and what it removes is listed in
`removed/`. New folders are also made for real, since compiled code may write into them. They are
listed in `made/`, hidden from the command's other runs, and removed at the end if they are empty.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import stat
import sysconfig
import tempfile
from collections.abc import Iterator
from os import link, listdir, lstat, mkdir, readlink, remove, rmdir
from pathlib import Path
from typing import Any

SYSTEM = ("/dev", "/proc", "/sys")
INSTALLED = (os.path.dirname(os.__file__), sysconfig.get_path("purelib"))
CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "IMAGE_CACHE_DIR")


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for the runs of one command, each of which has a subfolder there."""
    short = None if len(tempfile.gettempdir()) < 40 else "/tmp"  # it will hold Unix sockets
    with tempfile.TemporaryDirectory("", "devicesafe-", short, ignore_cleanup_errors=True) as name:
        root = Path(name).resolve()
        try:
            yield root
        finally:
            made = (os.fsdecode(note.read_bytes()) for note in root.glob("made/*/*"))
            for folder in sorted(made, reverse=True):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)


class View:
    """Its methods take paths that `resolve` has returned."""

    def __init__(self, folder: str) -> None:
        self.root, self.folder = os.path.dirname(folder), folder
        self.files, self.temp = os.path.join(folder, "files"), os.path.join(folder, "temp")
        for own in (self.files, self.temp):
            os.makedirs(own, exist_ok=True)
        self.untouched = _prefixes(self.root) + _apart_from_project(*SYSTEM, *INSTALLED)
        self.out = os.path.join(self.root, "out", "")  # of which each run has its own view
        # Shared, so that a download is kept.
        self.caches = _apart_from_project(
            "~/.cache", *filter(None, map(os.environ.get, CACHE_VARIABLES))
        )

    def resolve(self, file: Any, follow: bool = True) -> str | None:
        """The absolute path without links, or None for a file that the run uses as it is."""
        if not isinstance(file, str | bytes | os.PathLike) or not os.fspath(file):
            return None
        path = os.path.abspath(os.fsdecode(file))
        if self._is_shared(path) or self._is_shared(path := self._without_links(path, follow)):
            return None
        return path

    def own(self, path: str) -> str:
        return self.files + os.sep + path.replace(":" + os.sep, os.sep).lstrip(os.sep)

    def for_reading(self, path: str) -> str:
        is_own = _mode(self.own(path)) or any(map(_mode, self._notes(path)))
        return self.own(path) if is_own else path

    def for_writing(self, path: str, keep: bool = True) -> str:
        """The run's own copy, which has the real file's contents if `keep` is set."""
        own, mode = self.own(path), self.mode(path)
        if not stat.S_ISDIR(self.mode(os.path.dirname(path))):
            raise failure(errno.ENOENT, path)
        if mode and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
            return self.for_reading(path)  # a pipe or a device
        _make_folders(own if stat.S_ISDIR(mode) else os.path.dirname(own))
        if mode and not _mode(own):
            self._copy(path, keep)
        return own

    def mode(self, path: str) -> int:
        """The file's st_mode, or 0 if the run does not see it."""
        return _mode(self.for_reading(path))

    def names(self, folder: str) -> list[str]:
        if not stat.S_ISDIR(mode := self.mode(folder)):
            raise failure(errno.ENOTDIR if mode else errno.ENOENT, folder)
        notes = map(os.path.dirname, self._notes(os.path.join(folder, "any")))
        hidden = {name for listing in notes for name in _listing(listing)}
        real = [name for name in _listing(folder) if name not in hidden]
        return list(dict.fromkeys(real + _listing(self.own(folder))))

    def is_unchanged(self, folder: str) -> bool:
        notes = map(os.path.dirname, self._notes(os.path.join(folder, "any")))
        return self.for_reading(folder) == folder and not any(map(_mode, notes))

    def make_folder(self, path: str) -> None:
        if self.mode(path):
            raise failure(errno.EEXIST, path)
        mkdir(self.for_writing(path))
        if not _mode(path):
            self._note(self._notes(path)[1], path)
            with contextlib.suppress(OSError):  # such as a cluster's /scratch, on a laptop
                mkdir(path)

    def remove(self, path: str) -> None:
        """Removes a file, or an empty folder."""
        if stat.S_ISDIR(mode := self.mode(path)) and self.names(path):
            raise failure(errno.ENOTEMPTY, path)
        if not mode:
            raise failure(errno.ENOENT, path)
        self.hide(path)
        if _mode(self.own(path)):
            (rmdir if stat.S_ISDIR(mode) else remove)(self.own(path))

    def hide(self, path: str) -> None:
        if _mode(path):
            self._note(self._notes(path)[0], path)

    def _is_shared(self, path: str) -> bool:
        path += os.sep
        return path.startswith((*self.untouched, *self.caches)) and not path.startswith(self.out)

    def _without_links(self, path: str, follow: bool, depth: int = 0) -> str:
        parent, name = os.path.split(path)
        if not name or depth > 40:  # the system then reports the loop
            return path
        path = os.path.join(parent := self._without_links(parent, True, depth), name)
        if follow and stat.S_ISLNK(self.mode(path)):
            target = os.path.join(parent, readlink(self.for_reading(path)))
            return self._without_links(os.path.normpath(target), True, depth + 1)
        return path

    def _notes(self, path: str) -> tuple[str, str]:
        """The files that would say that this run has removed a path, or that a run has made it."""
        parent, name = os.path.split(path)
        within = os.path.join(hashlib.sha1(os.fsencode(parent)).hexdigest(), name or "root")
        return os.path.join(self.folder, "removed", within), os.path.join(self.root, "made", within)

    def _note(self, note: str, path: str) -> None:
        _make_folders(os.path.dirname(note))
        Path(note).write_bytes(os.fsencode(path))

    def _copy(self, path: str, keep: bool) -> None:
        """Copies atomically, since another rank may be doing the same."""
        if stat.S_ISLNK(_mode(path)):
            os.symlink(readlink(path), self.own(path))
            return
        with tempfile.NamedTemporaryFile(dir=self.temp) as copy:
            if keep:
                with open(path, "rb") as real:
                    shutil.copyfileobj(real, copy)
                copy.flush()
            os.chmod(copy.name, stat.S_IMODE(_mode(path)))
            with contextlib.suppress(FileExistsError):
                link(copy.name, self.own(path))


def failure(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), path)


def _prefixes(*folders: str) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.abspath(os.path.expanduser(each)), "") for each in folders)


def _apart_from_project(*folders: str) -> tuple[str, ...]:
    return tuple(
        each for each in _prefixes(*folders) if not (os.getcwd() + os.sep).startswith(each)
    )


def _mode(path: str) -> int:
    try:
        return lstat(path).st_mode
    except (OSError, ValueError):
        return 0


def _listing(folder: str) -> list[str]:
    return listdir(folder) if stat.S_ISDIR(_mode(folder)) else []


def _make_folders(folder: str) -> None:
    if not _mode(folder):
        os.makedirs(folder, exist_ok=True)
