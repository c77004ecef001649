"""Parses and formats amounts of memory, such as "24GB"."""

import re

from .errors import BadInput

PREFIXES = "KMGT"


def parse_size(size: int | str) -> int:
    """Returns the size in bytes. GB means 2**30 bytes, as in GPU specifications."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([KMGT])(?:I?B)?|B)", str(size).strip().upper())
    if match:
        size = int(float(match[1]) * 1024 ** (PREFIXES.index(match[2]) + 1 if match[2] else 0))
    if type(size) is not int or size < 1:
        raise BadInput(f"a GPU's memory needs a size and a unit, such as 24GB, not {size!r}")
    return size


def format_size(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, len(PREFIXES))
    return f"{size / 1024**power:.2f} {PREFIXES[power - 1]}iB" if power > 0 else f"{size} bytes"
