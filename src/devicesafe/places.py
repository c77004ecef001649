"""Locates lines of source code on the stack, and tells the user's code from libraries'."""

import functools
import linecache
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import NamedTuple

import torch

from .installation import LIBRARY


def _prefixes(*folders: str) -> tuple[str, ...]:
    """What the paths inside these folders start with. Windows ignores case."""
    return tuple(os.path.normcase(os.path.join(folder, "")) for folder in folders)


# On Windows the list also has Python's own folder, which holds the standard library.
_SITES = [folder for folder in site.getsitepackages() if folder not in site.PREFIXES]
_OURS = _prefixes(str(LIBRARY))
# To the simulator, these are a library like any other.
_TRAINING = _prefixes(str(LIBRARY / "engine"), str(LIBRARY / "images"))
_TORCH = _prefixes(os.path.dirname(torch.__file__))
_STANDARD = _prefixes(sysconfig.get_path("stdlib"))
_INSTALLED = _prefixes(*_SITES, site.getusersitepackages())


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        inside = self.file.startswith(os.getcwd() + os.sep)
        return f"{os.path.relpath(self.file) if inside else self.file}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


UNKNOWN = Place("<unknown>", 0)


@functools.cache
def owner(file: str) -> str:
    """Classifies a source file as "devicesafe", "torch", "python", "library" or "user"."""
    file = os.path.normcase(file)
    if file.startswith(_OURS):
        return "library" if file.startswith(_TRAINING) else "devicesafe"
    if os.path.basename(file) == "devicesafe":  # the console script, which forks have below them
        return "devicesafe"
    if file.startswith(_TORCH):
        return "torch"
    if file.startswith(_INSTALLED) or f"{os.sep}site-packages{os.sep}" in file:
        return "library"
    return "python" if file.startswith((*_STANDARD, "<frozen")) else "user"


def stack() -> Iterator[tuple[FrameType, int]]:
    """The running frames with their lines, innermost first."""
    return traceback.walk_stack(sys._getframe(1))


def traceback_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """The frames in an exception's traceback with their lines, innermost first."""
    return list(traceback.walk_tb(error.__traceback__))[::-1]


@functools.cache
def _is_users(file: str) -> bool:
    """Generated code, such as "<string>", has no line that the user could open."""
    return owner(file) == "user" and not file.startswith("<")


@functools.cache
def _is_outside_torch(file: str) -> bool:
    """Whether a file is the user's or a library's, and not torch's, Python's or ours."""
    return owner(file) in ("user", "library")


def _innermost(is_wanted: Callable[[str], bool]) -> Place | None:
    """The innermost running line in a wanted file."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_wanted(frame.f_code.co_filename):  # `stack` is too slow for every op
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno) if frame else None


def torch_caller() -> Place:
    """The line that called into torch, be it the user's or a library's."""
    return _innermost(_is_outside_torch) or UNKNOWN


def user_line() -> Place:
    """The innermost running line of the user's code, or of a library if there is none."""
    return _innermost(_is_users) or torch_caller()


def user_lines(frames: Iterable[tuple[FrameType, int]]) -> list[Place]:
    """The user's lines among these frames, or the libraries' lines if there are none."""
    places = [Place(frame.f_code.co_filename, line) for frame, line in frames]
    places = [place for place in places if _is_outside_torch(place.file)]
    return [place for place in places if _is_users(place.file)] or places or [UNKNOWN]


def model_lines(frames: Iterable[tuple[FrameType, int]]) -> Iterator[Place]:
    """The lines that could be at fault: the user's, and those in a library's nn.Module."""
    for frame, line in frames:
        code = frame.f_code
        if (whose := owner(file := code.co_filename)) == "torch":
            continue
        if whose == "devicesafe" and code.co_name == "examine":
            return  # the remaining frames belong to the checker's caller
        if file == "<string>" and frame.f_globals.get("__name__") != "__main__":
            continue  # the generated constructor of a named tuple or a dataclass
        if whose == "user" or (whose == "library" and _runs_in_a_module(frame)):
            yield Place(file, line)


def _runs_in_a_module(frame: FrameType) -> bool:
    code = frame.f_code
    has_self = code.co_varnames[:1] == ("self",) or "self" in code.co_freevars  # f_locals is slow
    return has_self and isinstance(frame.f_locals.get("self"), torch.nn.Module)


def calling_library() -> str:
    """The library whose code has called into torch, or "" if it was the user's code."""
    for frame, _ in stack():
        if _is_outside_torch(file := frame.f_code.co_filename):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            return (
                ""
                if owner(file) == "user"
                else package.removeprefix("pytorch_").removesuffix("_fabric")
            )
    return ""
