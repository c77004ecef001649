"""Tells the image readers what the current run has settled: its bit depth, and its release.

Both are kept in the environment, so that they reach any dataset and its worker processes.
Commands restore the environment when they end.
"""

import os

from ..errors import InputError, warn_once

BITS, FIRST_RULES = "RUN_IMAGE_BITS", "RUN_HAS_FIRST_RULES"


class Ambiguous(InputError):
    """The input can be read in more than one way, and a setting must decide."""


def apply(bits: int | None, first_rules: bool = False) -> None:
    if bits not in (None, *range(1, 17)):
        raise InputError(f"data.inferred.bits must be from 1 to 16, not {bits}.")
    os.environ[BITS] = str(16 if first_rules else bits or "")
    os.environ[FIRST_RULES] = "1" if first_rules else ""


def bits() -> int | None:
    """How many of a 16-bit file's bits are used. None if no training set has shown that."""
    return int(os.environ.get(BITS) or 0) or None


def has_first_rules() -> bool:
    return bool(os.environ.get(FIRST_RULES))


def refuse(topic: str, text: str) -> None:
    """Refuses ambiguous input. A run of an earlier release goes on as it began, with a warning."""
    if not has_first_rules():
        raise Ambiguous(text)
    warn_once(topic, text)
