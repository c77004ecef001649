"""Decodes a file as the image that a viewer would show."""

import numpy as np

from ...failures import InputError
from .cache import Decoded
from .formats import read_raster
from .raster import Raster, turn_upright


def decode_image(path: str, max_pixels: int) -> Decoded:
    """Upright pixels [H, W, 1 or 3] with the file's own values. Transparency is dropped."""
    raster = read_raster(path, max_pixels)
    pixels = turn_upright(_pixels(path, raster), raster.orientation)
    lowest, highest = pixels.min().item(), pixels.max().item()
    if not np.isfinite([lowest, highest]).all():
        raise InputError(f"{path} holds NaN or infinity: replace those values.")
    facts = {"lowest": lowest, "highest": highest, "orientation": raster.orientation}
    facts |= {"maximum": raster.maximum or white_of(pixels.dtype), "inverted": raster.white_is_zero}
    return Decoded(pixels, facts)


def white_of(dtype: np.dtype) -> int:
    """The value of white. Integers of more than 16 bits usually hold 16-bit images."""
    if dtype.kind == "f":
        return 1
    return 255 if dtype == np.uint8 else 65535


def _pixels(path: str, raster: Raster) -> np.ndarray:
    values = raster.values
    if raster.palette is not None:
        return palette_colours(raster.palette, values[..., 0])
    if values.dtype == bool:
        return np.where(values, np.uint8(255), np.uint8(0))
    if values.dtype.kind not in "iuf":
        raise InputError(f"{path} holds {values.dtype} values, which an image cannot.")
    return values.astype(np.float32) if values.dtype.kind == "f" else values


def palette_colours(palette: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Indices past the palette's end are black."""
    padded = np.vstack([palette, np.zeros((1, 3), np.uint8)])
    return padded.take(indices, axis=0, mode="clip")
