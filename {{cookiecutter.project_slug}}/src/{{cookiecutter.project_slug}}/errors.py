"""Errors that end a command with one message and no traceback, and warnings."""

import difflib
import sys
from collections.abc import Hashable, Iterable

_warned: set[Hashable] = set()


class Failure(Exception):
    """The run cannot go on, for a reason that a traceback would not help with."""

    status = 1


class InputError(Failure, ValueError):
    """A setting or a file is wrong."""

    status = 2


class HungUp(Failure):
    status = 129


class Interrupted(Failure):
    status = 130


class Terminated(Failure):
    status = 143


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


def warn_once(topic: Hashable, text: str) -> None:
    """Warns only the first time that this process meets `topic`, such as a fault and its folder."""
    if topic not in _warned:
        _warned.add(topic)
        warn(text)


def suggest(word: str, options: Iterable[str], likeness: float = 0.6) -> str:
    options = sorted(options)
    if close := difflib.get_close_matches(word, options, n=1, cutoff=likeness):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(options)}." if 0 < len(options) <= 20 else ""
