"""Redirects Python's file functions, and some of compiled libraries, through a run's view."""

import contextlib
import errno
import inspect
import os
import stat
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from ...internals import find, replace, wrap
from ...simulator.events import ValueAssumed, stream
from .view import View, failure

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
OPENERS = ("builtins:open", "io:open", "tarfile:bltn_open", "bz2:_builtin_open")
CLOSER = f"tempfile:_TemporaryFileCloser.{'close' if sys.version_info < (3, 12) else 'cleanup'}"
# Functions that only need another path, with that argument's position.
READERS = {
    **dict.fromkeys(("os:stat", "os:access", "os:listxattr", "os:getxattr"), 0),
    "torch._C:PyTorchFileReader.__init__": 1,
    "torch._C:import_ir_module": 1,
    "torch:UntypedStorage.from_file": 0,
    **dict.fromkeys(("safetensors:safe_open", "safetensors.torch:safe_open"), 0),
    "pyarrow:memory_map": 0,
}
EDITORS = dict.fromkeys(("os:chmod", "os:chown", "os:utime", "os:truncate", "os:setxattr"), 0)
WRITERS = {
    "torch._C:PyTorchFileWriter.__init__": 1,
    "torch._C:ScriptModule.save": 1,
    **dict.fromkeys((f"safetensors{part}:serialize_file" for part in ("", ".torch", ".numpy")), 1),
    "tokenizers:Tokenizer.save": 1,
}


@contextlib.contextmanager
def hiding_files(folder: str) -> Iterator[None]:
    """In the block, this process writes into `folder`, and sees those files in their places."""
    view = View(folder)
    functions = _Functions(view)
    tables = (READERS, view.for_reading), (EDITORS, view.for_writing)
    wrappers: dict[str, Callable] = {
        path: partial(functions.redirect, choose, position)
        for table, choose in (*tables, (WRITERS, partial(view.for_writing, keep=False)))
        for path, position in table.items()
    }
    wrappers |= dict.fromkeys(OPENERS, functions.open_file)
    wrappers |= dict.fromkeys(("os:lstat", "os:readlink"), functions.read_link)
    wrappers |= dict.fromkeys(("os:remove", "os:unlink", "os:rmdir"), functions.remove)
    wrappers |= dict.fromkeys(("os:rename", "os:replace"), functions.rename)
    for name in ("open", "mkdir", "listdir", "scandir", "link", "symlink"):
        wrappers[f"os:{name}"] = getattr(functions, name)
    wrappers["shutil:rmtree"] = functions.rmtree
    wrappers["tempfile:_sanitize_params"] = functions.choose_temp_folder
    wrappers[CLOSER] = lambda original, closer: original(closer, unlink=os.unlink)
    with contextlib.ExitStack() as undo, stream.listening(functions):
        for path, wrapper in wrappers.items():
            wrap(undo, path, wrapper)
        for name in ("lstat", "scandir"):  # Python 3.13's Path.glob has its own references
            if inspect.isbuiltin(find(path := f"glob:_StringGlobber.{name}")):
                replace(undo, path, staticmethod(getattr(os, name)))
        yield


class _Functions:
    """Each method takes the original function first. The audit events are for the detectors."""

    def __init__(self, view: View) -> None:
        self.view = view

    def on_assumption(self, event: ValueAssumed) -> None:
        self.view.caches = ()  # from now on, what the script would cache may be meaningless

    def redirect(
        self, choose: Callable, position: int, original: Callable, /, *args: Any, **kwargs: Any
    ) -> Any:
        keyword = next((name for name in ("path", "filename") if name in kwargs), "")
        file = args[position] if len(args) > position else kwargs.get(keyword)
        if (path := self._resolve(file, kwargs, kwargs.get("follow_symlinks", True))) is None:
            return original(*args, **kwargs)
        with _naming(file):
            if len(args) > position:
                return original(*args[:position], choose(path), *args[position + 1 :], **kwargs)
            return original(*args, **kwargs | {keyword: choose(path)})

    def read_link(self, original: Callable, /, path: Any, **options: Any) -> Any:
        own = self._resolve(path, options, follow=False)
        with _naming(path):
            return original(self.view.for_reading(own) if own else path, **options)

    def open_file(self, original: Callable, /, file: Any, *args: Any, **options: Any) -> Any:
        if len(args) < 7 and not options.get("opener") and self.view.resolve(file):
            options["opener"] = partial(os.open, mode=0o666)
        return original(file, *args, **options)

    def open(self, original: Callable, /, path: Any, flags: int, *args: Any, **options: Any) -> int:
        if (own := self._resolve(path, options)) is None:
            return original(path, flags, *args, **options)
        with _naming(path):
            if flags & WRITING:
                own = self.view.for_writing(own, keep=not flags & os.O_TRUNC)
            else:
                own = self.view.for_reading(own)
            if own.startswith(self.view.files):
                sys.audit("open", path, None, flags)
            return original(own, flags, *args, **options)

    def mkdir(self, original: Callable, /, path: Any, *args: Any, **options: Any) -> None:
        if (own := self._resolve(path, options, follow=False)) is None:
            return original(path, *args, **options)
        sys.audit("os.mkdir", path, 0o777, -1)
        with _naming(path):
            return self.view.make_folder(own)

    def remove(self, original: Callable, /, path: Any, **options: Any) -> None:
        if (own := self._resolve(path, options, follow=False)) is None:
            return original(path, **options)
        if not stat.S_ISDIR(self.view.mode(own)):
            sys.audit("os.remove", path, -1)
        with _naming(path):
            return self.view.remove(own)

    def rename(self, original: Callable, /, src: Any, dst: Any, **options: Any) -> None:
        view = self.view
        old, new = (self._resolve(path, options, follow=False) for path in (src, dst))
        if old is None and new is None:
            return original(src, dst, **options)
        sys.audit("os.rename", src, dst, -1, -1)
        if old is not None and old == new:
            return None
        if stat.S_ISDIR(os.lstat(src).st_mode):
            if os.path.lexists(dst):
                os.rmdir(dst)
            os.mkdir(dst)
            for name in os.listdir(src):
                self.rename(original, os.path.join(src, name), os.path.join(dst, name))
            return os.rmdir(src)
        with _naming(src):
            target = view.for_writing(new, keep=False) if new else dst
            original(view.for_writing(old) if old else src, target)
        return view.hide(old) if old else None

    def link(self, original: Callable, /, src: Any, dst: Any, **options: Any) -> None:
        old, new = (self._resolve(path, options, follow=False) for path in (src, dst))
        source = self.view.for_writing(old) if old else src  # or a write would reach the real one
        original(source, self.view.for_writing(new, keep=False) if new else dst, **options)

    def symlink(
        self, original: Callable, /, src: Any, dst: Any, *args: Any, **options: Any
    ) -> None:
        if (new := self._resolve(dst, options, follow=False)) and self.view.mode(new):
            raise failure(errno.EEXIST, dst)
        original(src, self.view.for_writing(new) if new else dst, *args, **options)

    def listdir(self, original: Callable, /, path: Any = None) -> list:
        if (own := self._changed_folder(path)) is None:
            return original(path)
        sys.audit("os.listdir", path)
        with _naming(path):
            names = self.view.names(own)
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, original: Callable, /, path: Any = None) -> Any:
        if self._changed_folder(path) is None:
            return original(path)
        return _Entries([_Entry(os.fspath(path or "."), name) for name in os.listdir(path)])

    def rmtree(self, original: Callable, /, path: Any, *args: Any, **options: Any) -> None:
        """shutil's own works on descriptors of folders, which would be the real ones."""
        if self._resolve(path, options, follow=False) is None or not os.path.isdir(path):
            return original(path, *args, **options)
        sys.audit("shutil.rmtree", path, None)
        for folder, folders, files in os.walk(path, topdown=False):
            for name in (*files, *folders):
                with contextlib.suppress(FileNotFoundError):  # another rank was first
                    os.remove(os.path.join(folder, name))
        with contextlib.suppress(FileNotFoundError):
            return os.rmdir(path)

    def choose_temp_folder(self, original: Callable, prefix: Any, suffix: Any, folder: Any) -> Any:
        """Temporary files are real ones, since they are often given to another program."""
        *names, chosen, kind = original(prefix, suffix, folder)
        if folder is None and self.view.resolve(chosen):
            chosen = self.view.temp if kind is str else os.fsencode(self.view.temp)
        return *names, chosen, kind

    def _changed_folder(self, path: Any) -> str | None:
        own = self.view.resolve("." if path is None else path)
        return None if own is None or self.view.is_unchanged(own) else own

    def _resolve(self, file: Any, options: dict, follow: bool = True) -> str | None:
        is_relative = any(key.endswith("dir_fd") and options[key] is not None for key in options)
        return None if is_relative else self.view.resolve(file, follow)


@contextlib.contextmanager
def _naming(file: Any) -> Iterator[None]:
    """Makes an error name the path that the script knows."""
    try:
        yield
    except OSError as error:
        if error.filename is not None:
            error.filename = os.fspath(file) if isinstance(file, os.PathLike) else file
        raise


class _Entry:
    """What os.scandir yields."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Entries(contextlib.AbstractContextManager):
    def __init__(self, entries: list[_Entry]) -> None:
        self.entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self.entries)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.entries = iter(())
