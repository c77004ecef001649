"""Reads GIF files with Pillow. Each frame is drawn over the one before it."""

import numpy as np
from PIL import Image, ImageSequence

from ...failures import InputError
from .pillow import ignoring_size
from .playback import Frames, frame_of
from .raster import Raster, check_pages, check_size

MAX_TOTAL_PIXELS = 10_000_000_000  # reaching the last frame decodes all the others


def count_pages(path: str) -> int:
    with ignoring_size(), Image.open(path) as image:
        count = getattr(image, "n_frames", 1)
        check_pages(path, count)
        if count * image.width * image.height > MAX_TOTAL_PIXELS:
            raise InputError(f"{path} decodes to more than {MAX_TOTAL_PIXELS:,} pixels: split it.")
    return count


def read(path: str, page: int, max_pixels: int) -> Raster:
    with ignoring_size():
        frame = frame_of(path, page, key_frame=0, decode=lambda: _decode(path, max_pixels))
    check_size(path, frame.width * frame.height, max_pixels)
    values = np.asarray(
        frame.convert("RGBA")
    )  # writers renumber the palette, so only colours count
    return Raster(values[..., :3], alpha=values[..., 3])


def _decode(path: str, max_pixels: int) -> Frames:
    with Image.open(path) as image:
        for number, frame in enumerate(ImageSequence.Iterator(image)):
            check_size(path, frame.width * frame.height, max_pixels)  # a frame can enlarge it
            yield number, frame.copy()
