"""Reads masks as class numbers, and checks that each lies on its image."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from ...failures import InputError
from .. import pictures, run_rules
from ..decoding import cache
from ..decoding.cache import Decoded
from ..decoding.formats import file_and_page
from ..decoding.labels import TRANSPARENT, decode_labels, decode_visible_labels
from ..decoding.raster import UPRIGHT, turn_upright
from .class_map import ClassMap, as_override


@dataclass
class Mask:
    """A mask file's labels. Crop them first, and pass the crop to `to_classes`."""

    labels: np.ndarray  # [H, W]
    facts: dict[str, Any]
    classes: np.ndarray  # the class of each of facts["labels"]

    def to_classes(self, labels: np.ndarray) -> Tensor:
        known = np.array(self.facts["labels"], labels.dtype)
        return torch.from_numpy(self.classes[known.searchsorted(labels)])


def load_mask(path: str, class_map: ClassMap) -> Mask:
    """Reads a mask through the cache."""
    by_alpha = class_map.transparent not in (None, "colour")
    decode = decode_visible_labels if by_alpha else decode_labels
    return _as_mask(path, cache.load(decode, path, run_rules.max_pixels()), class_map)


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
