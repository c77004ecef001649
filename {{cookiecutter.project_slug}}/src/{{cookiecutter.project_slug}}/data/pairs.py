"""Pairs each image with its mask, by name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ..errors import InputError, suggest
from .decoding.formats import pages_of
from .folders import find_pictures, is_picture, relative_name, walk_all_links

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
    image_files = find_pictures(image_folder)
    mask_files = [f for _, files in walk_all_links(mask_folder) for f in files if is_picture(f)]
    if image_folder == mask_folder:  # only the suffix tells a mask from an image
        mask_suffixes = tuple(filter(None, mask_suffixes))
    elif mask_folder.is_relative_to(image_folder):
        image_files = [file for file in image_files if not Path(file).is_relative_to(mask_folder)]
    images, masks = _by_name(image_files, image_folder), _by_name(mask_files, mask_folder)
    if image_folder == mask_folder:
        images = {name: file for name, file in images.items() if not name.endswith(mask_suffixes)}
    images = {name: file for name, file in images.items() if name.endswith(image_suffixes)}
    if names:
        images = _listed(images, root / names, image_suffixes)

    pairs: list[tuple[str, str]] = []
    for name, image in images.items():
        stems = [name.removesuffix(suffix) for suffix in image_suffixes]
        candidates = [stem + suffix for stem in stems for suffix in mask_suffixes]
        if mask := next((masks[each] for each in candidates if each in masks), None):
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


def _by_name(files: Iterable[str], folder: Path) -> dict[str, str]:
    named: dict[str, str] = {}
    for file in files:
        name = relative_name(file, folder)
        if named.setdefault(name, file) != file:
            raise InputError(f"{named[name]} and {file} share a name, so they cannot be paired.")
    return named


def _listed(images: dict[str, str], file: Path, suffixes: Iterable[str]) -> dict[str, str]:
    """The images that a text file names, with or without their extension."""
    try:
        lines = [line.strip() for line in file.read_text(encoding="utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read the list of names {file} as UTF-8 text: {error}.") from None
    listed = set()
    for number, line in enumerate(lines, 1):
        if line and not line.startswith("#"):
            # Further columns, such as a class or the mask's path, may follow the name.
            files = [
                text if is_picture(text) else f"{text}.png" for text in (line, line.split()[0])
            ]
            names = [relative_name(each, Path()) + suffix for each in files for suffix in suffixes]
            if not (found := [name for name in names if name in images]):
                raise InputError(
                    f"line {number} of {file} names {line!r}, which is not among the images."
                )
            listed.add(found[0])
    if not listed:
        raise InputError(f"{file} lists no image.")
    return {name: image for name, image in images.items() if name in listed}


def _pair_pages(image: str, mask: str) -> list[tuple[str, str]]:
    images, masks = pages_of(image), pages_of(mask)
    if len(images) != len(masks):
        raise InputError(f"{image} holds {len(images)} image(s), but {mask} holds {len(masks)}.")
    return list(zip(images, masks, strict=True))
