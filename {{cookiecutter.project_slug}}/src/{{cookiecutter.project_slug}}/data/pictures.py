"""Reads an image to the same tensor however it was saved.

A dataset calls `load_pixels`, crops the array, and then converts only the crop with `to_tensor`.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import InputError, warn_once
from .decoding import cache, formats, pillow
from .decoding.cache import Decoded
from .decoding.images import decode_image, white_of

MAX_PIXELS = 64_000_000

# The values of black and white in files of more than 8 bits, such as [0, 4095] for a 12-bit camera.
ValueRange = Sequence[float] | None


def load_pixels(path: str | Path, value_range: ValueRange = None) -> Decoded:
    """An image's `array` [H, W, 1 or 3] in the file's own dtype, through the cache."""
    return _check_range(path, cache.load(decode_image, str(path), MAX_PIXELS), value_range)


def to_tensor(pixels: np.ndarray, value_range: ValueRange = None) -> Tensor:
    """Converts pixels [H, W, 1 or 3] to RGB [3, H, W], from 0 to 1."""
    image = np.empty((3, *pixels.shape[:2]), np.float32)
    image[:] = pixels.transpose(2, 0, 1)
    if value_range is None or pixels.dtype == np.uint8:
        image /= white_of(pixels.dtype)
    else:
        black, white = value_range
        image -= black
        image /= white - black
        image.clip(0, 1, out=image)
    return torch.from_numpy(image)


def read_picture(path: str | Path, value_range: ValueRange = None) -> Tensor:
    """A whole image as RGB [3, H, W], from 0 to 1. It does not use the cache."""
    image = _check_range(path, decode_image(str(path), MAX_PIXELS), value_range)
    if value_range is None and is_almost_black(image):
        warn_once(("dark", os.path.dirname(path)), explain_darkness(str(path), [image]))
    return to_tensor(image.array, value_range)


def open_picture(path: str | Path) -> Image.Image:
    """Pillow's image of a file, decoded and turned upright."""
    with formats.naming_the_file(str(path)):
        formats.register_heic(str(path))
        with pillow.opened(str(path), MAX_PIXELS) as image:
            return ImageOps.exif_transpose(image)


def to_image(picture: Tensor) -> Image.Image:
    """Converts a tensor [3, H, W], from 0 to 1, to an 8-bit image."""
    # One channel at a time, which keeps the copies of a large image small.
    channels = [channel.float().clamp(0, 1).mul_(255).round_().byte() for channel in picture]
    return Image.fromarray(torch.stack(channels, dim=-1).cpu().numpy())


def is_almost_black(image: Decoded) -> bool:
    """Whether a deep image uses under a quarter of its range, as 12 bits stored in 16 do."""
    return image.array.dtype != np.uint8 and image.facts["high"] < white_of(image.array.dtype) / 4


def explain_darkness(where: str, images: Sequence[Decoded]) -> str:
    high, dtype = max(image.facts["high"] for image in images), images[0].array.dtype
    white = high if dtype.kind == "f" else 2 ** max(int(high).bit_length(), 8) - 1
    return (
        f"{where} reads almost black: the values reach only {high:g}, but white is "
        f"{white_of(dtype)} in {dtype.name} files. {_advise(0, white or 1)}"
    )


def _check_range(path: str | Path, image: Decoded, value_range: ValueRange) -> Decoded:
    low, high, white = image.facts["low"], image.facts["high"], white_of(image.array.dtype)
    if value_range is None and not 0 <= low <= high <= white:
        advice = _advise(min(low, 0), max(high, 1))
        raise InputError(f"{path} has values outside 0 to {white}. {advice}")
    match value_range:
        case None:
            return image
        case [int() | float() as black, int() | float() as brightest] if black < brightest:
            return image
    raise InputError(f"value_range must be [black, white], such as [0,4095], not {value_range}.")


def _advise(black: float, white: float) -> str:
    values = f"[{black:g},{white:g}]"
    return (
        f"Give the values of black and white: 'data.train.value_range={values}' "
        f"'data.val.value_range={values}'"
    )
