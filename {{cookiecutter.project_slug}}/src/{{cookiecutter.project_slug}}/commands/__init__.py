"""One function per command, each in the file of its name."""

from typing import NamedTuple


class Outcome(NamedTuple):
    text: str | None  # None on every rank but the first
    status: int = 0
