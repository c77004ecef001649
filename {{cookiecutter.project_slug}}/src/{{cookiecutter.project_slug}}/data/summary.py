"""Describes what a dataset found, so that a misread shows before training and not after."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from .decoding.cache import Decoded, current_cache
from .decoding.formats import file_and_page
from .folders import walk
from .pictures import ValueRange, explain_darkness, is_almost_black, load_pixels, to_tensor

Item = TypeVar("Item")

# How much is decoded for a summary, so that a large dataset does not delay the start.
MAX_INSPECTED, MAX_SECONDS = 200, 3


@dataclass
class Summary:
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Each image's file and page, to find those that training and validation share.
    images: Sequence[tuple[str, int]] = ()


def summarize_images(root: Path, images: Sequence[str], value_range: ValueRange) -> Summary:
    """Counts the images, and gives the sizes and values of a spread of them."""
    inspected = [_without_pixels(load_pixels(path, value_range)) for path in spread(images)]
    sizes = sorted({(each.facts["width"], each.facts["height"]) for each in inspected}, key=np.prod)
    extremes = sizes[:1] + sizes[1:][-1:]
    line = f"{count(len(images), 'image')} in {root}"
    if len(inspected) < len(images):
        line += f", of which {len(inspected)} were inspected"
    line += ": " + " to ".join(f"{width} x {height}" for width, height in extremes) + " pixels"

    summary = Summary([line], images=[file_and_page(path) for path in images])
    for dtype in sorted({each.array.dtype.name for each in inspected}):
        alike = [each for each in inspected if each.array.dtype.name == dtype]
        low, high = min(e.facts["low"] for e in alike), max(e.facts["high"] for e in alike)
        darkest, brightest = to_tensor(np.array([[[low], [high]]], dtype), value_range)[0, 0]
        summary.lines.append(
            f"{dtype} values from {low:g} to {high:g}, read as {darkest:.2g} to {brightest:.2g}"
        )
        if value_range is None and sum(map(is_almost_black, alike)) >= len(alike) / 2:
            summary.warnings.append(
                explain_darkness(str(root), list(filter(is_almost_black, alike)))
            )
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


def _without_pixels(image: Decoded) -> Decoded:
    """Keeps the dtype and the facts, and frees the memory."""
    height, width = image.array.shape[:2]
    return Decoded(np.empty(0, image.array.dtype), image.facts | {"height": height, "width": width})
