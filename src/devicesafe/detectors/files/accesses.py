"""Tells the monitor which files a rank tests for, opens, locks, moves and removes."""

import contextlib
import importlib.util
import os
import re
import stat
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ...places import Place, owner, stack, user_line
from ...watching.hooks import around
from ...watching.link import link
from ..audit import Audited, start_auditing
from ..crashes import Crashing
from .signalling import Synchronizes

# "make" is a mkdir that fails if the folder exists. "create" is any creation that cannot collide.
Mode = Literal["read", "write", "append", "update", "replace", "remove", "make", "create"]

# Files of installed packages, of the system and in libraries' caches are not watched.
UNWATCHED_FOLDERS = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in (sys.prefix, sys.base_prefix, "/dev", "/proc", "/sys", "/etc")
    if not os.path.join(os.getcwd(), "").startswith(os.path.join(folder, ""))
)
CACHES = tuple(os.sep + name for name in ("__pycache__", ".cache", "site-packages", "pymp-"))
BOOKKEEPING = re.compile(r"devicesafe-\w+.(made|records|\w+.(files|removed))\b")  # our own scratch
LOCKS = ("fcntl:flock", "fcntl:lockf") if importlib.util.find_spec("fcntl") else ()


class Access(NamedTuple):
    path: str
    mode: Mode
    place: Place
    by_library: bool
    tested_at: Place | None  # where the rank has just asked whether the path exists


class TestsPath(NamedTuple):
    """The rank tests for a path or lists a folder, and so may see a writer's progress."""

    path: str
    is_there: bool
    place: Place


class FileProbe:
    def __init__(self) -> None:
        self.tested: deque[TestsPath] = deque(maxlen=8)
        self.opened: deque[str] = deque(maxlen=8)
        self.latest: Place | None = None
        start_auditing()

    def on_audit(self, event: Audited) -> None:
        name, arguments = event
        if name == "open" and _watched_path(arguments[0]) and not _is_folder(arguments[0]):
            flags = arguments[2]
            if flags & os.O_EXCL:  # it is a lock, or a temporary file with a name of its own
                self._report(arguments[0], "create")
            else:
                self._report(arguments[0], _mode(flags))
        elif name == "os.rename" and arguments[2:] == (-1, -1):
            self._report(arguments[0], "remove")
            self._report(arguments[1], "replace")
        elif name in ("os.remove", "shutil.rmtree") and arguments[1] in (-1, None):
            self._report(arguments[0], "remove")
        elif name == "os.mkdir":
            callers = (
                frame for frame, _ in stack() if frame.f_code.co_name in ("makedirs", "mkdir")
            )
            is_lenient = any(frame.f_locals.get("exist_ok") for frame in callers)
            self._report(arguments[0], "create" if is_lenient else "make")
        elif name in ("os.listdir", "os.scandir"):
            self._report_test(arguments[0] or ".", True)

    @around("torch.serialization:_open_zipfile_writer_file.__init__")
    def save(self, original: Callable, writer: Any, name: str) -> None:
        self._report(name, "write")  # torch.save opens its file in C++
        original(writer, name)

    @around("os:stat", "os:access")
    def test_path(self, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        is_there = False
        try:
            found = original(*args, **kwargs)
            is_there = found is not False
            return found
        finally:
            if args and kwargs.get("dir_fd") is None:
                self._report_test(args[0], is_there)

    @around(*LOCKS)
    def lock(self, original: Callable, file: Any, *args: Any) -> None:
        original(file, *args)
        locked = os.fstat(file if isinstance(file, int) else file.fileno())
        for path in set(self.opened):
            with contextlib.suppress(OSError):
                if os.path.samestat(locked, os.lstat(path)):
                    link.send(Synchronizes(path), wait=True)

    def on_crash(self, event: Crashing) -> None:
        if event.place == self.latest:
            time.sleep(3)  # if a race caused the crash, give the writer time to report its access

    def _report_test(self, file: Any, is_there: bool) -> None:
        if path := _watched_path(file):
            self.tested.appendleft(test := TestsPath(path, is_there, user_line()))
            link.send(test, wait=True)

    def _report(self, file: Any, mode: Mode) -> None:
        if path := _watched_path(file):
            owners = (owner(frame.f_code.co_filename) for frame, _ in stack())
            by_library = next((o for o in owners if o in ("user", "library")), "") != "user"
            tested_at = next((test.place for test in list(self.tested) if test.path == path), None)
            mode = "create" if mode == "make" and not tested_at else mode  # it may catch the error
            self.latest = user_line()
            self.opened.append(path)
            link.send(Access(path, mode, self.latest, by_library, tested_at), wait=True)


def _is_folder(file: Any) -> bool:
    """Whether an `open` is of a folder, as in tempfile, or of a relative name inside rmtree."""
    if len(link.ranks) < 2 or isinstance(file, int):
        return False
    with contextlib.suppress(OSError, ValueError):
        return stat.S_ISDIR(os.lstat(file).st_mode) or _in_rmtree()
    return _in_rmtree()


def _in_rmtree() -> bool:
    return any(frame.f_code.co_qualname == "rmtree" for frame, _ in stack())


def _watched_path(file: Any) -> str | None:
    if len(link.ranks) < 2 or not isinstance(file, str | bytes | os.PathLike):
        return None
    path = os.path.abspath(os.fsdecode(file))
    if path.endswith(".py") or any(part in path for part in (*CACHES, ".pyc", "\0")):
        return None
    path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    return None if path.startswith(UNWATCHED_FOLDERS) or BOOKKEEPING.search(path) else path


def _mode(flags: int) -> Mode:
    if flags & os.O_TRUNC:
        return "write"
    if flags & os.O_APPEND:
        return "append"
    if flags & os.O_CREAT:
        return "create"  # touch
    return "update" if flags & (os.O_WRONLY | os.O_RDWR) else "read"
