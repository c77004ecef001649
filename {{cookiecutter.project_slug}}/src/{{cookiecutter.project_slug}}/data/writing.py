"""Writes a prediction as a PNG, with the depth of its input."""

import io
from typing import IO

import numpy as np
from PIL import Image, PngImagePlugin
from torch import Tensor

from .pictures import Pixels, to_image

Picture = Image.Image | np.ndarray  # Pillow cannot hold colours of 16 bits, so those are an array
PNG_HEADER_BYTES = 33


def to_image_like(picture: Tensor, like: Pixels | None) -> Picture:
    """Converts a tensor [3, H, W], from 0 to 1. An input of over 8 bits gives 16.

    The result then has the input's channels, and its values for black and white if 16 bits hold
    them.
    """
    if like is None or like.array.dtype == np.uint8:
        return to_image(picture)
    low, high = sorted((like.black, like.white))
    if like.array.dtype.kind == "f" or low < 0 or high > 65535:
        low, high = 0, 65535
    values, is_grey = picture.float().clamp(0, 1), like.array.shape[2] == 1
    values = values.mean(0) if is_grey else values.movedim(0, -1)
    array = values.mul_(high - low).add_(low).round_().cpu().numpy().astype(np.uint16, order="C")
    return Image.fromarray(array) if is_grey else array


def write_png(image: Picture, file: IO[bytes], software: str) -> None:
    if isinstance(image, np.ndarray):
        import imagecodecs

        encoded = imagecodecs.png_encode(image)
    else:
        image.save(buffer := io.BytesIO(), "PNG")
        encoded = buffer.getvalue()
    file.write(encoded[:PNG_HEADER_BYTES])
    PngImagePlugin.putchunk(file, b"tEXt", b"Software\0" + software.encode())
    file.write(encoded[PNG_HEADER_BYTES:])
