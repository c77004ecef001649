"""Infers how many bits a training set uses, since cameras store 10, 12 or 14 of them in 16."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .decoding.formats import TIFF_SIGNATURES, VIDEOS, file_and_page, naming_the_file, pages_of
from .pictures import DEPTHS, Pixels, load_pixels

# How many samples are read from a dataset that does not list its images, unless one is deep.
SAMPLES_TO_FIND_DEEP_IMAGES = 32


def infer_bits(images: list[str], samples: Iterator[Any], noted: list[Pixels]) -> int | None:
    """The fewest bits that hold every value. None if the depth of no image is in question.

    It reads a dataset's `images`, or else its `samples`.
    `noted` is the list of an open `noting_images` block, in which the dataset was built.
    """
    bits = _bits_of(noted)
    for count, _ in enumerate(_read_files(images) if images else samples):
        bits = max(bits, _bits_of(noted))
        noted.clear()
        if bits == DEPTHS[-1] or not (bits or images or count < SAMPLES_TO_FIND_DEEP_IMAGES):
            break
    return bits or None


def _bits_of(images: list[Pixels]) -> int:
    return max((each.bits_needed for each in images if each.has_unstated_depth), default=0)


def _read_files(images: list[str]) -> Iterator[Any]:
    is_deep = functools.cache(_may_be_deep)
    return (load_pixels(image) for image in images if is_deep(file_and_page(image)[0]))


def _may_be_deep(file: str) -> bool:
    """Looks only at the header or the first frame, so that 8-bit files need not be decoded."""
    if file.lower().endswith((".jpg", ".jpeg")):
        return False
    if file.lower().endswith(VIDEOS):
        return load_pixels(pages_of(file)[0]).has_unstated_depth
    with naming_the_file(file), open(file, "rb") as stream:
        header = stream.read(32)
        if header.startswith(TIFF_SIGNATURES):
            import tifffile

            with tifffile.TiffFile(file) as tiff:
                return any(series.dtype != np.uint8 for series in tiff.series)
    if header.startswith(b"\x89PNG"):
        return header[24:25] == b"\x10"  # the bit depth
    return header.startswith((b"P2", b"P3", b"P5", b"P6"))  # PGM and PPM
