"""Errors that end a command with one message and no traceback, and warnings."""

import difflib
import sys
from collections.abc import Hashable, Iterable

HIDDEN = "***"
SHORTEST_SECRET = 6  # shorter text would also be found in unrelated words

_warned: set[Hashable] = set()
_concealed: dict[str, str] = {}  # what a message shows in place of each private text


class Failure(Exception):
    """The run cannot go on, for a reason that a traceback would not help with."""

    status = 1

    def __str__(self) -> str:
        return _without_secrets(super().__str__())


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
    print(f"warning: {_without_secrets(text)}", file=sys.stderr, flush=True)


def warn_once(topic: Hashable, text: str) -> None:
    """Warns only the first time that this process meets `topic`, such as a fault and its folder."""
    if topic not in _warned:
        _warned.add(topic)
        warn(text)


def conceal(text: str, stand_in: str = HIDDEN) -> None:
    """Keeps text out of this process's messages. Without a stand-in, it is a credential."""
    if len(text) >= SHORTEST_SECRET and _concealed.get(text) != HIDDEN:
        _concealed[text] = stand_in


def credentials() -> list[str]:
    return [text for text, stand_in in _concealed.items() if stand_in == HIDDEN]


def _without_secrets(message: str) -> str:
    for text in sorted(_concealed, key=len, reverse=True):
        message = message.replace(text, _concealed[text]).replace(
            repr(text)[1:-1], _concealed[text]
        )
    return message


def suggest(word: str, options: Iterable[str], likeness: float = 0.6) -> str:
    options = sorted(options)
    if close := difflib.get_close_matches(word, options, n=1, cutoff=likeness):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(options)}." if 0 < len(options) <= 20 else ""
