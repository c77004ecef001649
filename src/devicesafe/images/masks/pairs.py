"""Pairs each image with its mask, by name."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ...failures import InputError, suggest
from ..decoding.formats import pages_of
from ..folders import by_name, find_image_files, is_picture, walk_all_links
from .name_lists import Line, paths_meant, read_names

# What may follow the shared part of a name without any setting. The first match counts.
IMAGE_SUFFIXES: tuple[str, ...] = ("", "_leftImg8bit")
MASK_SUFFIXES: tuple[str, ...] = ("", "_mask", "-mask", "_label", "_gt", "_gtFine_labelIds", "_seg")


@dataclass
class Layout:
    """Where images and masks lie. These are the keys of the dataset's `layout`."""

    images: str | None = None  # a folder in root. By default images/, or else root itself
    masks: str | None = None  # a folder in root. By default masks/, or else beside the images
    image_suffix: str | None = None  # what follows the shared name, such as _sat
    mask_suffix: str | None = None
    skip_unlabelled: bool = False  # leave out images that have no mask
    turn_masks: bool | None = None  # whether masks need their image's EXIF rotation

    @classmethod
    def from_config(cls, settings: Mapping[str, Any] | None) -> "Layout":
        kinds = {field.name: field.type for field in fields(cls)}
        for name, value in (settings or {}).items():
            if name not in kinds:
                raise InputError(f"layout has no key {name}. {suggest(str(name), kinds)}")
            if not isinstance(value, kinds[name]):  # type: ignore[arg-type]
                raise InputError(f"layout.{name} cannot be {value!r}. Put text in quotes.")
        return cls(**settings or {})

    def folders(self, root: Path) -> tuple[Path, Path]:
        """The folder of the images, and that of the masks."""
        images = root / (self.images or ("images" if (root / "images").is_dir() else ""))
        if self.masks or (root / "masks").is_dir():
            return images, root / (self.masks or "masks")
        return images, images


def find_pairs(root: Path, layout: Layout, names: str | None = None) -> list[tuple[str, str]]:
    """The paths of each image and its mask. Stacks are paired page by page.

    `names` is a text file in `root` that lists the images to use, one on each line.
    """
    image_folder, mask_folder = layout.folders(root)
    image_suffixes = IMAGE_SUFFIXES if layout.image_suffix is None else (layout.image_suffix,)
    mask_suffixes = MASK_SUFFIXES if layout.mask_suffix is None else (layout.mask_suffix,)
    image_files = find_image_files(image_folder)
    mask_files = [f for _, files in walk_all_links(mask_folder) for f in files if is_picture(f)]
    if image_folder == mask_folder:  # only the suffix tells a mask from an image
        mask_suffixes = tuple(filter(None, mask_suffixes))
    elif mask_folder.is_relative_to(image_folder):
        image_files = [file for file in image_files if not Path(file).is_relative_to(mask_folder)]
    images, masks = by_name(image_files, image_folder), by_name(mask_files, mask_folder)
    if image_folder == mask_folder:
        images = {name: file for name, file in images.items() if not name.endswith(mask_suffixes)}
    images = {name: file for name, file in images.items() if name.endswith(image_suffixes)}
    listed: dict[str, Line] = {}
    if names:
        listed = read_names(root / names, images, image_suffixes, [image_folder, root])
        images = {name: image for name, image in images.items() if name in listed}

    pairs: list[tuple[str, str]] = []
    for name, image in images.items():
        stems = [name.removesuffix(suffix) for suffix in image_suffixes]
        candidates = [stem + suffix for stem in stems for suffix in mask_suffixes]
        if mask := next((masks[each] for each in candidates if each in masks), None):
            if name in listed:
                _check_listed_mask(listed[name], image, mask, [mask_folder, root])
            pairs += _pair_pages(image, mask)
        elif not layout.skip_unlabelled:
            raise InputError(
                f"{image} has no mask: expected {mask_folder / (candidates or [name])[0]}.png. "
                "For other folders or names, set images, masks, image_suffix or mask_suffix in "
                "data.train.layout. To leave such images out, set layout.skip_unlabelled=true."
            )
    if not pairs:
        raise InputError(f"no image in {image_folder} has a mask in {mask_folder}.")
    return pairs


def _check_listed_mask(line: Line, image: str, mask: str, folders: list[Path]) -> None:
    """Masks are paired by name, so a list that gives the image another mask is refused."""
    paths = [path for column in line.columns for path in paths_meant(column, folders)]
    files = [path for path in paths if is_picture(path) and os.path.isfile(path)]
    others = [file for file in files if not os.path.samefile(file, image)]
    if others and not any(os.path.samefile(file, mask) for file in others):
        raise InputError(
            f"{line.place} pairs {image} with {others[0]}, but by name its mask is {mask}. "
            "Set masks or mask_suffix in data.train.layout, or remove that column."
        )


def _pair_pages(image: str, mask: str) -> list[tuple[str, str]]:
    images, masks = pages_of(image), pages_of(mask)
    if len(images) != len(masks):
        raise InputError(f"{image} holds {len(images)} image(s), but {mask} holds {len(masks)}.")
    return list(zip(images, masks, strict=True))
