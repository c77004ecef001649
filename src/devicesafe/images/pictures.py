"""Reads an image to the same tensor however it was saved.

A dataset calls `load_pixels`, crops the array, and then converts only the crop to a tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..failures import InputError
from . import run_rules
from .decoding import cache
from .decoding.images import decode_image

DEPTHS = (8, 10, 12, 14, 16)  # the bits that a 16-bit file may use

# The values of black and white in files of more than 8 bits, such as [0, 4095] for a 12-bit camera.
ValueRange = Sequence[float] | None


@dataclass
class Pixels:
    """An image with the values of its file. Crop `array`, and pass the crop to `to_tensor`."""

    array: np.ndarray  # [H, W, 1 or 3]
    facts: dict[str, Any]  # such as its "lowest" and "highest" value
    black: float
    white: float
    has_given_range: bool = False

    def to_tensor(self, crop: np.ndarray) -> Tensor:
        """Converts to RGB [3, H, W], from 0 to 1."""
        image = np.empty((3, *crop.shape[:2]), np.float32)
        image[:] = crop.transpose(2, 0, 1)
        image -= self.black
        image /= self.white - self.black
        return torch.from_numpy(image.clip(0, 1, out=image))

    def without_values(self) -> "Pixels":
        """Keeps the dtype, the channels and the facts, and frees the memory."""
        facts = self.facts | {"size": (self.array.shape[1], self.array.shape[0])}
        return replace(self, array=self.array[:0, :0].copy(), facts=facts)

    @property
    def has_unstated_depth(self) -> bool:
        """Whether it may hold fewer bits than it seems to, as 12 bits stored in 16 do."""
        return not self.has_given_range and self.facts["maximum"] == 65535

    @property
    def bits_needed(self) -> int:
        return next(bits for bits in DEPTHS if self.facts["highest"] < 2**bits)


def load_pixels(path: str | Path, value_range: ValueRange = None) -> Pixels:
    """Reads an image through the cache."""
    return _as_pixels(
        path, cache.load(decode_image, str(path), run_rules.max_pixels()), value_range
    )


def read_picture(path: str | Path, value_range: ValueRange = None) -> Tensor:
    """A whole image as RGB [3, H, W], from 0 to 1. It does not use the cache."""
    image = _as_pixels(path, decode_image(str(path), run_rules.max_pixels()), value_range)
    return image.to_tensor(image.array)


def _as_pixels(path: str | Path, decoded: cache.Decoded, value_range: ValueRange) -> Pixels:
    facts = decoded.facts
    image = Pixels(decoded.array, facts, 0.0, facts["maximum"], value_range is not None)
    match value_range:
        case None if facts["lowest"] < 0 or facts["highest"] > facts["maximum"]:
            advice = _advise(min(facts["lowest"], 0), max(facts["highest"], 1))
            raise InputError(f"{path} has values outside 0 to {facts['maximum']}. {advice}")
        case None:
            low, high = 0.0, _white_of_run(path, image) if image.has_unstated_depth else image.white
        case [int() | float(), int() | float()] if value_range[0] < value_range[1]:
            low, high = (0, facts["maximum"]) if image.array.dtype == np.uint8 else value_range
        case _:
            raise InputError(
                f"value_range must be [black, white], such as [0,4095], not {value_range}."
            )
    image.black, image.white = (high, low) if facts["inverted"] else (low, high)
    for noted in run_rules.NOTED:
        noted.append(image.without_values())
    return image


def _white_of_run(path: str | Path, image: Pixels) -> int:
    """White at the depth of the training set. It refuses an image that would be misread."""
    bits, highest = run_rules.bits(), image.facts["highest"]
    if bits is None and image.bits_needed < 16 and highest > 0:
        problem = (
            f"reach only {highest} of 65535, so it may be dark or have {image.bits_needed} bits"
        )
    elif bits is not None and image.bits_needed > bits:
        problem = f"reach {highest}, but the training set has {bits} bits"
    else:
        return 2 ** (bits or 16) - 1
    raise InputError(f"the values of {path} {problem}. {_advise(0, 2**image.bits_needed - 1)}")


def _advise(black: float, white: float) -> str:
    values = f"[{black:g},{white:g}]"
    return (
        f"Give the values of black and white as value_range: 'data.train.value_range={values}' "
        f"'data.val.value_range={values}'"
    )
