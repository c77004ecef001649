"""Decodes a mask as one integer label per pixel. `ClassMap` gives each label its class."""

from dataclasses import replace

import numpy as np

from ...failures import InputError
from .cache import Decoded
from .formats import read_raster
from .images import palette_colours, white_of
from .raster import Raster, turn_upright

JPEG_TINT = 24  # how far the channels of a grey pixel may drift apart in a lossy file
TRANSPARENT = -(2**31)  # a label below all others


def decode_labels(path: str, max_pixels: int) -> Decoded:
    """Upright labels [H, W]: grey values, palette indices, or colours as 0xRRGGBB.

    The facts list the labels that occur, with each one's colour and number of pixels.
    """
    return _decode(path, read_raster(path, max_pixels), hidden=None)


def decode_visible_labels(path: str, max_pixels: int) -> Decoded:
    """The same, but a pixel that is mostly transparent has the label TRANSPARENT."""
    raster = read_raster(path, max_pixels)
    if raster.alpha is None:
        return _decode(path, raster, hidden=None)
    hidden = raster.alpha <= raster.alpha.max() / 2
    values = raster.values if raster.palette is not None else raster.values * ~hidden[..., None]
    return _decode(path, replace(raster, values=values), hidden)


def _decode(path: str, raster: Raster, hidden: np.ndarray | None) -> Decoded:
    if raster.palette is not None and _means_its_colours(raster, raster.palette):
        colours = palette_colours(raster.palette, raster.values[..., 0])
        if raster.alpha is not None:
            colours[raster.alpha == 0] = 0
        raster = replace(raster, values=colours, palette=None)
    values, alpha_unused = _integers(path, raster.values), False
    if raster.palette is None and hidden is None:
        values, alpha_unused = _apply_alpha(raster, values)
    in_colour = values.shape[2] == 3 and np.ptp(values, axis=2).max() > JPEG_TINT * raster.lossy
    if in_colour:
        labels = _pack(values >> 8 if values.dtype == np.uint16 else values)
    else:
        labels = values[..., values.shape[2] // 2]
    found, counts = np.unique(labels if hidden is None else labels[~hidden], return_counts=True)
    if hidden is not None:
        labels = np.where(hidden, TRANSPARENT, labels.astype(np.int32))
    colours = found if in_colour else _pack(_colours_of(found, raster))

    facts = {
        "labels": found.tolist(),
        "colours": colours.tolist(),
        "counts": counts.tolist(),
        "in_colour": bool(in_colour),
        "lossy": raster.lossy,
        "orientation": raster.orientation,
        "transparent": 0 if hidden is None else int(hidden.sum()),  # not among the labels
        "alpha_unused": alpha_unused,
        # An optimiser keeps only the colours that occur, in an order of its own.
        "palette_in_doubt": raster.palette is not None
        and len(found) == len(raster.palette)
        and 0 in colours[1:].tolist()
        and bool(colours[0]),
    }
    return Decoded(turn_upright(labels, raster.orientation), facts)


def _means_its_colours(raster: Raster, palette: np.ndarray) -> bool:
    """Whether an optimiser has evidently numbered the palette, so its indices are not classes."""
    used = np.unique(raster.values)
    colours = palette_colours(palette, used)
    has_two = used.tolist() == [0, 1]
    if has_two and raster.alpha is not None:
        opaque = np.unique(raster.values[..., 0][raster.alpha > 0])
        if opaque.tolist() == [0]:  # a shape, then transparency
            return True
    if len(palette) and (palette == palette[:, :1]).all():  # all grey
        too_dark_to_view = 0 < palette.max() < 64
        return bool(too_dark_to_view or palette[0, 0] > min(colours.min(), 127))
    return bool(has_two and colours[0].any() and not colours[1].any())  # a colour, then black


def _colours_of(labels: np.ndarray, raster: Raster) -> np.ndarray:
    """How a viewer shows each label."""
    if raster.palette is not None:
        return palette_colours(raster.palette, labels)
    is_on_or_off = raster.values.dtype == bool or (
        labels.max(initial=0) == 1 and not raster.values.any()
    )
    greys = labels.astype(np.int64) * (255 if is_on_or_off else 1)
    return np.stack([greys.clip(0, 255)] * 3, axis=-1)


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


def _pack(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return red << 16 | green << 8 | blue
