"""Describes what a dataset found, so that a misread shows before training and not after."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from .decoding.cache import current_cache
from .decoding.formats import file_and_page
from .folders import walk
from .pictures import Pixels, ValueRange, load_pixels

Item = TypeVar("Item")

# How much is decoded for a summary, so that a large dataset does not delay the start.
MAX_INSPECTED, MAX_SECONDS = 200, 3


@dataclass
class Summary:
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def summarize_images(root: Path, images: Sequence[str], value_range: ValueRange) -> Summary:
    """Counts the images, and gives the sizes and values of a spread of them."""
    inspected = [load_pixels(path, value_range).without_values() for path in spread(images)]
    sizes = sorted({each.facts["size"] for each in inspected}, key=np.prod)
    extremes = sizes[:1] + sizes[1:][-1:]
    line = f"{count(len(images), 'image')} in {root}"
    if len(inspected) < len(images):
        line += f", of which {len(inspected)} were inspected"
    line += ": " + " to ".join(f"{width} x {height}" for width, height in extremes) + " pixels"

    summary = Summary([line])
    for dtype in sorted({each.array.dtype.name for each in inspected}):
        alike = [each for each in inspected if each.array.dtype.name == dtype]
        summary.lines.append(f"{dtype} {_describe_values(alike)}")
    if cache := current_cache():
        summary.lines.append(f"cached in {cache.folder}, up to {cache.budget / 1e9:g} GB")
    return summary


def describe_skipped(folders: Iterable[Path], used: Iterable[str]) -> list[str]:
    """A line that counts, by extension, the files in the folders that are not used."""
    files = {file for folder in folders for files in walk(folder) for file in files}
    skipped = sorted(files - {file_and_page(path)[0] for path in used})
    if not skipped:
        return []
    kinds = Counter(os.path.splitext(file)[1].lower() or "without extension" for file in skipped)
    listed = ", ".join(f"{number} {kind}" for kind, number in kinds.most_common(5))
    return [f"{count(len(skipped), 'file')} skipped ({listed}), such as {skipped[0]}"]


def spread(items: Sequence[Item]) -> Iterator[Item]:
    """Items from all over the sequence, until enough of them or of time has been used."""
    deadline = time.monotonic() + MAX_SECONDS
    order = np.random.default_rng(0).choice(len(items), min(len(items), MAX_INSPECTED), False)
    for number, index in enumerate(order):
        if number >= 4 and time.monotonic() > deadline:
            return
        yield items[index]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _describe_values(images: Sequence[Pixels]) -> str:
    stored = [(each, each.facts[end]) for each in images for end in ("lowest", "highest")]
    values = [value for _, value in stored]
    read = [(value - each.black) / (each.white - each.black) + 0.0 for each, value in stored]
    text = f"values from {min(values):g} to {max(values):g}"
    text += f", read as {min(read):.2g} to {max(read):.2g}"
    return text if min(read) >= 0 and max(read) <= 1 else f"{text} and clipped to 0 to 1"
