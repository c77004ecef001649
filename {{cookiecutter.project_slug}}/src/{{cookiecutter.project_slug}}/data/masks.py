"""Reads masks as class numbers, and derives the other targets from them."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from ..errors import InputError
from ..sample_files import run_rules
from . import pictures
from .class_map import IGNORED as IGNORED
from .class_map import ClassMap, as_override
from .decoding import cache
from .decoding.cache import Decoded
from .decoding.formats import file_and_page
from .decoding.labels import TRANSPARENT, decode_labels, decode_visible_labels
from .decoding.raster import UPRIGHT, turn_upright

REACH = 8  # pixels on each side of a border that a distance map tells apart
# A colour for each class, with black for the background.
PALETTE = torch.arange(256)[:, None] * torch.tensor([241, 167, 73]) % 256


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
    by_alpha = class_map.transparent not in (None, "colour")
    decode = decode_visible_labels if by_alpha else decode_labels
    return _as_mask(path, cache.load(decode, path, pictures.MAX_PIXELS), class_map)


def may_be_turned(path: str) -> bool:
    """Whether an image has an EXIF rotation. It reads only the header."""
    with contextlib.suppress(Exception), Image.open(file_and_page(path)[0]) as image:
        # The base class's method, since that of a PNG would decode the pixels.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, UPRIGHT) != UPRIGHT
    return True  # decoding it will tell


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
        run_rules.refuse("turned", advice.strip())
    return Mask(labels, mask.facts, mask.classes)


def _as_mask(path: str, decoded: Decoded, class_map: ClassMap) -> Mask:
    facts = decoded.facts
    if facts["alpha_unused"] and class_map.transparent is None:
        run_rules.refuse(
            "alpha",
            f"the colours of {path} and its transparency show different shapes. If the "
            f"transparency is the mask, set {as_override('transparent: 0, other: 1')}. If the "
            f"colours are, set {as_override('transparent: colour')}",
        )
    if facts["palette_in_doubt"] and not class_map.is_given:
        colours = enumerate(sorted(facts["colours"]))
        by_colour = ", ".join(f'"#{colour:06x}": {number}' for number, colour in colours)
        by_index = ", ".join(f"{label}: {label}" for label in facts["labels"])
        run_rules.refuse(
            "palette",
            f"black is not index 0 in the palette of {path}. If its colours mark the classes, give "
            f"each its class: {as_override(by_colour)}. If its indices do, set "
            + as_override(by_index),
        )
    classes = class_map.classes_of(path, facts) if facts["labels"] else np.empty(0, np.int64)
    if facts["transparent"]:  # these pixels have a label and a class of their own
        first = {"labels": TRANSPARENT, "colours": 0, "counts": facts["transparent"]}
        facts = facts | {name: [value, *facts[name]] for name, value in first.items()}
        classes = np.insert(classes, 0, class_map.transparent)
    return Mask(decoded.array, facts, classes)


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
