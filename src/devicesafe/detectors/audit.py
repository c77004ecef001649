"""Forwards the Python audit events that probes need to the event stream."""

import functools
import sys
from typing import NamedTuple

from ..simulator.events import stream

WANTED = frozenset(
    {"open", "os.rename", "os.remove", "os.mkdir", "os.listdir", "os.scandir"}
    | {"shutil.rmtree", "sys.excepthook"}
)


class Audited(NamedTuple):
    """An audit event, which Python raises just before the action."""

    name: str
    arguments: tuple


@functools.cache  # Python never removes an audit hook
def start_auditing() -> None:
    def hook(name: str, arguments: tuple) -> None:
        if name in WANTED:
            stream.emit(Audited(name, arguments))

    sys.addaudithook(hook)
