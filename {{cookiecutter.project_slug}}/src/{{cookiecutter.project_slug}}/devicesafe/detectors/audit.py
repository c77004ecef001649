"""Puts those of Python's audit events that a probe needs on the stream."""

import functools
import sys
from typing import NamedTuple

from ..simulator.events import stream

WANTED = frozenset(
    {"open", "os.rename", "os.remove", "os.mkdir", "os.listdir", "os.scandir"}
    | {"shutil.rmtree", "sys.excepthook"}
)


class Audited(NamedTuple):
    """Python is about to do this."""

    name: str
    arguments: tuple


@functools.cache  # Python never removes an audit hook
def start_auditing() -> None:
    def hook(name: str, arguments: tuple) -> None:
        if name in WANTED:
            stream.emit(Audited(name, arguments))

    sys.addaudithook(hook)
