"""Tells the image readers what the current run has settled: its bit depth, limit and release.

They are kept in the environment, so that they reach any dataset and its worker processes.
Commands restore the environment when they end.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ..failures import InputError, warn_once

BITS, FIRST_RULES = "RUN_IMAGE_BITS", "RUN_HAS_FIRST_RULES"
MAX_PIXELS, DEFAULT_MAX_PIXELS = "RUN_MAX_PIXELS", 64_000_000
NOTED: list[list[Any]] = []  # of each open `noting_images` block


def apply(bits: int | None, first_rules: bool = False) -> None:
    if bits not in (None, *range(1, 17)):
        raise InputError(f"data.inferred.bits must be from 1 to 16, not {bits}.")
    os.environ[BITS] = str(16 if first_rules else bits or "")
    os.environ[FIRST_RULES] = "1" if first_rules else ""


def bits() -> int | None:
    """How many of a 16-bit file's bits are used. None if no training set has shown that."""
    return int(os.environ.get(BITS) or 0) or None


def limit_pixels(limit: int | None) -> None:
    os.environ[MAX_PIXELS] = str(limit or "")


def max_pixels() -> int:
    return int(os.environ.get(MAX_PIXELS) or DEFAULT_MAX_PIXELS)


@contextlib.contextmanager
def noting_images() -> Iterator[list[Any]]:
    """Yields a list that gets the `Pixels` of each image read in the block, without its values."""
    NOTED.append([])
    try:
        yield NOTED[-1]
    finally:
        NOTED.pop()


def has_first_rules() -> bool:
    return bool(os.environ.get(FIRST_RULES))


def refuse(topic: str, text: str) -> None:
    """Refuses ambiguous input. A run of an earlier release goes on as it began, with a warning."""
    if not has_first_rules():
        raise InputError(text)
    warn_once(topic, text)
