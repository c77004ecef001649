"""A file's values as they are stored, before they are taken for colours or for labels."""

import os
from dataclasses import dataclass

import numpy as np

from ...failures import InputError

UPRIGHT = 1  # the EXIF orientation of an image that needs no turning
MAX_PAGES = 1_000_000  # of a stack or a GIF


@dataclass
class Raster:
    values: np.ndarray  # [H, W, 1] for grey values or palette indices, [H, W, 3] for RGB
    alpha: np.ndarray | None = None  # [H, W]
    palette: np.ndarray | None = None  # [N, 3], uint8
    white_is_zero: bool = False
    maximum: int | None = None  # if the file declares one below its dtype's, as 12-bit PGM does
    lossy: bool = False  # as JPEG is
    orientation: int = UPRIGHT


def turn_upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """Undoes an EXIF orientation, from 1 to 8, on an array [H, W, ...]."""
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        array = array[::-1]
    if orientation in (2, 3, 6, 7):
        array = array[:, ::-1]
    return array


def check_size(path: str, pixels: int, max_pixels: int) -> None:
    if pixels > max_pixels:
        raise InputError(
            f"{path} has more than {max_pixels:,} pixels: shrink it, tile it, or raise "
            "data.max_pixels."
        )


def check_pages(path: str, pages: int) -> None:
    if pages > MAX_PAGES:
        raise InputError(f"{path} claims more than {MAX_PAGES:,} pages: split it.")


def version_of(path: str) -> tuple[int, ...]:
    """What changes when a file does. `cp -p` and rsync restore the mtime, but not the ctime."""
    status = os.stat(path)
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
