"""Decodes a mask as one integer label per pixel. `../class_map.py` gives each label its class."""

import numpy as np

from ...errors import InputError
from .cache import Decoded
from .formats import read_raster
from .images import palette_colours, white_of
from .raster import Raster, turn_upright

JPEG_TINT = 24  # how far the channels of a grey pixel may drift apart in a lossy file


def decode_labels(path: str, max_pixels: int) -> Decoded:
    """Upright labels [H, W]: grey values, palette indices, or colours as 0xRRGGBB.

    The facts list the labels that occur, with each one's colour and number of pixels.
    """
    raster = read_raster(path, max_pixels)
    values, alpha_unused = _apply_alpha(raster, _integers(path, raster.values))
    in_colour = values.shape[2] == 3 and np.ptp(values, axis=2).max() > JPEG_TINT * raster.lossy
    if in_colour:
        labels = _pack(values >> 8 if values.dtype == np.uint16 else values)
    elif raster.palette is not None:
        labels = _palette_labels(values[..., 0], raster.palette)
    else:
        labels = values[..., values.shape[2] // 2]

    found, counts = np.unique(labels, return_counts=True)
    if in_colour:
        colours = found
    elif raster.palette is not None and np.array_equal(labels, values[..., 0]):
        colours = _pack(palette_colours(raster.palette, found))
    else:
        colours = _pack(np.stack([found.astype(np.int64).clip(0, 255)] * 3, axis=-1))
    facts = {"labels": found.tolist(), "colours": colours.tolist(), "counts": counts.tolist()}
    facts |= {"in_colour": bool(in_colour), "lossy": raster.lossy, "alpha_unused": alpha_unused}
    facts |= {"orientation": raster.orientation}
    return Decoded(turn_upright(labels, raster.orientation), facts)


def _integers(path: str, values: np.ndarray) -> np.ndarray:
    """The stored numbers. Whether a viewer shows 0 as black or as white does not matter."""
    if values.dtype == bool:
        return (values != 0).astype(np.uint8)
    if values.dtype.kind in "iu":
        return values
    if not (np.isfinite(values) & (values == values.round())).all():
        raise InputError(f"{path} holds fractions or NaN, but a mask holds class numbers.")
    return values.astype(np.int32)


def _apply_alpha(raster: Raster, values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Takes the shape from the alpha channel, if the colour is the same everywhere.

    Also returns whether the alpha channel shows another shape than the colours, which were used.
    """
    alpha = raster.alpha
    if alpha is None or alpha.min() == white_of(alpha.dtype):
        return values, False
    if (values != values[0, 0]).any():
        return values, bool(alpha.any() and values[alpha == 0].any())
    if not values[0, 0].any() and alpha.max() < 64:  # too faint to be seen, so class numbers
        return alpha.astype(np.uint8)[..., None], False
    colour = values[0, 0] if values[0, 0].any() else np.ones(1, np.uint8)
    return (alpha > alpha.max() / 2)[..., None] * colour, False


def _palette_labels(indices: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """The indices, unless an optimiser has evidently numbered a grey image's values anew."""
    if not len(palette) or (palette != palette[:, :1]).any():
        return indices
    greys = palette[:, 0]
    if greys[0] > 127 and (greys[1:] < 128).all() and indices.max() <= 1:  # white, then black
        return 1 - indices
    if 0 < greys.max() < 64:  # too dark to be meant for the eye, so class numbers
        return palette_colours(palette, indices)[..., 0]
    return indices


def _pack(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return red << 16 | green << 8 | blue
