"""Reads an image to the same tensor however it was saved.

A dataset calls `load_pixels`, crops the array, and then converts only the crop to a tensor.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import InputError, warn_once
from .decoding import cache, formats, pillow
from .decoding.images import decode_image

MAX_PIXELS = 64_000_000

# The values of black and white in files of more than 8 bits, such as [0, 4095] for a 12-bit camera.
ValueRange = Sequence[float] | None


@dataclass
class Pixels:
    """An image with the values of its file. Crop `array`, and pass the crop to `to_tensor`."""

    array: np.ndarray  # [H, W, 1 or 3]
    facts: dict[str, Any]  # such as its "lowest" and "highest" value
    black: float
    white: float

    def to_tensor(self, crop: np.ndarray) -> Tensor:
        """Converts to RGB [3, H, W], from 0 to 1."""
        image = np.empty((3, *crop.shape[:2]), np.float32)
        image[:] = crop.transpose(2, 0, 1)
        image -= self.black
        image /= self.white - self.black
        return torch.from_numpy(image.clip(0, 1, out=image))

    @property
    def uses_few_bits(self) -> bool:
        """Whether it fills under a quarter of its range, as 12 bits stored in 16 do."""
        return self.array.dtype != np.uint8 and self.facts["highest"] < self.facts["maximum"] / 4


def load_pixels(path: str | Path, value_range: ValueRange = None) -> Pixels:
    """Reads an image through the cache."""
    return _as_pixels(path, cache.load(decode_image, str(path), MAX_PIXELS), value_range)


def read_picture(path: str | Path, value_range: ValueRange = None) -> Tensor:
    """A whole image as RGB [3, H, W], from 0 to 1. It does not use the cache."""
    image = _as_pixels(path, decode_image(str(path), MAX_PIXELS), value_range)
    if value_range is None and image.uses_few_bits:
        warn_once(("few bits", os.path.dirname(path)), explain_few_bits(str(path), [image]))
    return image.to_tensor(image.array)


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


def explain_few_bits(where: str, images: Sequence[Pixels]) -> str:
    highest, first = max(image.facts["highest"] for image in images), images[0]
    is_float = first.array.dtype.kind == "f"
    likely_white = highest if is_float else 2 ** max(int(highest).bit_length(), 8) - 1
    return (
        f"{where} reads almost {'white' if first.facts['inverted'] else 'black'}: the values "
        f"reach only {highest:g} of {first.facts['maximum']}. {_advise(0, likely_white or 1)}"
    )


def _as_pixels(path: str | Path, image: cache.Decoded, value_range: ValueRange) -> Pixels:
    facts = image.facts
    match value_range:
        case None if facts["lowest"] < 0 or facts["highest"] > facts["maximum"]:
            advice = _advise(min(facts["lowest"], 0), max(facts["highest"], 1))
            raise InputError(f"{path} has values outside 0 to {facts['maximum']}. {advice}")
        case None:
            low, high = 0.0, facts["maximum"]
        case [int() | float(), int() | float()] if value_range[0] < value_range[1]:
            low, high = (0, facts["maximum"]) if image.array.dtype == np.uint8 else value_range
        case _:
            raise InputError(
                f"value_range must be [black, white], such as [0,4095], not {value_range}."
            )
    black, white = (high, low) if facts["inverted"] else (low, high)
    return Pixels(image.array, facts, black, white)


def _advise(black: float, white: float) -> str:
    values = f"[{black:g},{white:g}]"
    return (
        f"Give the values of black and white: 'data.train.value_range={values}' "
        f"'data.val.value_range={values}'"
    )
