"""Reads masks as class numbers, and derives the other targets from them."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from .pictures import open_picture

IGNORED = -1
REACH = 8  # pixels on each side of a border that a distance map tells apart


def read_mask(path: str | Path, classes: int, ignore: int | None = None) -> Tensor:
    """[H, W] with 0 for the background, 1 to `classes`, and IGNORED."""
    image = open_picture(path)
    values = np.asarray(image)  # of a palette picture, the indices
    if values.ndim == 3:
        colours = values[..., : 1 if image.mode in ("LA", "PA") else 3]
        if (colours != colours[..., :1]).any():
            raise InputError(f"{path} is in colour, but a mask holds class numbers.")
        values = values[..., 0]
    mask = torch.from_numpy(values.astype(np.int64))
    found = set(np.unique(values).tolist()) - {ignore}
    ignored = mask == (IGNORED if ignore is None else ignore)
    if classes == 1 and (found <= {0, 255} or found <= {0, 65535}):  # black and white
        mask = mask.clamp(max=1)
    elif str(path).lower().endswith((".jpg", ".jpeg")) and max(found, default=0) > classes:
        raise InputError(f"{path} is a JPEG, which blurs class numbers: save masks as PNG.")
    elif wrong := found - set(range(classes + 1)):
        raise InputError(
            f"{path} holds the value {max(wrong)}, but the classes are 0 to {classes}. "
            "Raise `classes`, or name the value as `ignore`."
        )
    return mask.masked_fill(ignored, IGNORED)


def distance_maps(mask: Tensor, classes: int) -> Tensor:
    """[K, H, W]: 0 far outside a class, 8 on its border, 16 deep inside."""
    inside = mask == torch.arange(1, classes + 1)[:, None, None]
    signed = torch.where(inside, _distance_to(~inside) - 0.5, 0.5 - _distance_to(inside))
    return signed.clamp(-REACH, REACH) + REACH


def _distance_to(region: Tensor) -> Tensor:
    """Euclidean, and exact up to REACH. Squares add, so one axis can go after the other."""
    squares = torch.where(region, 0.0, torch.inf)
    for _ in range(2):
        padded, width = F.pad(squares, (REACH, REACH), value=torch.inf), squares.size(-1)
        for shift in range(2 * REACH + 1):
            squares = squares.minimum(padded[..., shift : shift + width] + (shift - REACH) ** 2)
        squares = squares.mT
    return squares.sqrt()
