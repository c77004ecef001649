"""Reads masks as class numbers, and derives the other targets from them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, warn_once
from . import pictures
from .class_map import IGNORED as IGNORED
from .class_map import ClassMap
from .decoding import cache
from .decoding.cache import Decoded
from .decoding.labels import decode_labels
from .decoding.raster import UPRIGHT, turn_upright

REACH = 8  # pixels on each side of a border that a distance map tells apart


@dataclass
class Mask:
    """A mask file's labels. Crop them first, and pass the crop to `to_classes`."""

    labels: np.ndarray  # [H, W]
    facts: dict[str, Any]
    classes: np.ndarray  # the class of each of facts["labels"]

    def to_classes(self, labels: np.ndarray) -> Tensor:
        known = np.array(self.facts["labels"], labels.dtype)
        return torch.from_numpy(self.classes[known.searchsorted(labels)])


def read_mask(path: str | Path, classes: int, ignore: int | None = None) -> Tensor:
    """A whole mask [H, W], with 0 for the background, 1 to `classes`, and IGNORED."""
    decoded = decode_labels(str(path), pictures.MAX_PIXELS)
    mask = _as_mask(str(path), decoded, ClassMap(classes, ignore, None))
    return mask.to_classes(mask.labels)


def load_mask(path: str, class_map: ClassMap) -> Mask:
    """Reads a mask through the cache."""
    return _as_mask(path, cache.load(decode_labels, path, pictures.MAX_PIXELS), class_map)


def align(mask: Mask, image: pictures.Pixels, files: tuple[str, str], turn: bool | None) -> Mask:
    """Checks that the mask lies on the image. `turn` applies the image's EXIF rotation."""
    (image_file, mask_file), labels = files, mask.labels
    only_image_turned = (
        mask.facts["orientation"] == UPRIGHT and image.facts["orientation"] > UPRIGHT
    )
    advice = ""
    if only_image_turned and turn:
        labels = turn_upright(labels, image.facts["orientation"])
    elif only_image_turned and turn is None:
        advice = (
            f" {image_file} is turned upright by its EXIF tag, but its mask has none. If the "
            "masks were drawn on the unturned images, set data.train.layout.turn_masks=true. "
            "If not, set it to false."
        )
    if labels.shape != image.array.shape[:2]:
        sizes = [f"{array.shape[1]} x {array.shape[0]}" for array in (labels, image.array)]
        raise InputError(
            f"{mask_file} is {sizes[0]} pixels, but {image_file} is {sizes[1]}.{advice}"
        )
    # A quarter turn of an oblong image is settled by the sizes.
    if advice and (image.facts["orientation"] <= 4 or labels.shape[0] == labels.shape[1]):
        warn_once(("turned", os.path.dirname(image_file)), advice.strip())
    return Mask(labels, mask.facts, mask.classes)


def _as_mask(path: str, decoded: Decoded, class_map: ClassMap) -> Mask:
    if decoded.facts["alpha_unused"]:
        warn_once(
            ("alpha", os.path.dirname(path)),
            f"{path} is read by its colours, also where it is transparent. If its alpha channel "
            "is the mask, save that channel alone.",
        )
    if decoded.facts["palette_in_doubt"] and not class_map.rules:
        warn_once(
            ("palette", os.path.dirname(path)),
            f"{path} is read by its palette indices, but black is not index 0. If its colours "
            "mark the classes, give each colour its class in class_map.",
        )
    return Mask(decoded.array, decoded.facts, class_map.classes_of(path, decoded.facts))


def distance_maps(mask: Tensor, classes: int) -> Tensor:
    """[K, H, W]: 0 far outside a class, 8 on its border, 16 deep inside."""
    inside = mask.numpy() == np.arange(1, classes + 1)[:, None, None]
    maps = np.zeros(inside.shape, np.float32)
    for index in np.flatnonzero(inside.any(axis=(1, 2))):
        to_inside, to_outside = _distance_to(np.stack([inside[index], ~inside[index]]))
        signed = np.where(inside[index], to_outside - 0.5, 0.5 - to_inside)
        maps[index] = signed.clip(-REACH, REACH) + REACH
    return torch.from_numpy(maps)


def _distance_to(regions: np.ndarray) -> np.ndarray:
    """Each pixel's Euclidean distance to each region [N, H, W], exact up to REACH.

    Squared distances add, so the search can run along one axis and then along the other.
    """
    far = (REACH + 1) ** 2
    squares = (~regions).astype(np.min_scalar_type(2 * far)) * far
    for _ in range(2):
        nearest = squares.copy()
        for shift in range(1, REACH + 1):
            moved = squares + shift**2
            np.minimum(nearest[:, shift:], moved[:, :-shift], out=nearest[:, shift:])
            np.minimum(nearest[:, :-shift], moved[:, shift:], out=nearest[:, :-shift])
        squares = np.ascontiguousarray(nearest.swapaxes(1, 2))
    return torch.from_numpy(squares).float().sqrt().numpy()
