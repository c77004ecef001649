"""Holds out a share of one folder for validation, as `data.val_share` or `data.folds` asks.

A hash of its name decides where a file goes, so that it stays there when others are added.
Copies go where the first of their names goes.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..failures import InputError
from . import run_rules
from .copies import originals
from .decoding.names import file_and_page, relative_name


def split_images(images: Sequence[str], root: Path, split: str, val_share: float) -> list[str]:
    """The images of `split`, "train" or "val". The pages of a stack stay together."""
    kept = split_groups(group_images(images, root), split, val_share)
    return [image for pages in kept.values() for image in pages]


def group_images(images: Sequence[str], root: Path) -> dict[str, list[str]]:
    """The pages of each file, by its name."""
    files: dict[str, list[str]] = {}
    for image in images:
        files.setdefault(relative_name(image, root), []).append(image)
    return files


def fold_images(groups: Mapping[str, list[str]], folds: int, fold: int) -> list[str]:
    """The images of one fold. Groups are dealt out in turn, or else each is cut into stretches."""
    first_name = _first_names(groups)
    distinct = sorted(set(first_name.values()), key=_position)
    if len(distinct) >= folds:
        own = set(distinct[fold::folds])
        return [image for name in groups if first_name[name] in own for image in groups[name]]
    if max(map(len, groups.values())) < folds:
        raise InputError(f"data.folds={folds} needs as many different files, not {len(distinct)}.")
    return [
        image
        for images in groups.values()
        for image in images[fold * len(images) // folds : (fold + 1) * len(images) // folds]
    ]


def split_groups(
    groups: Mapping[str, list[str]], split: str, val_share: float, shortest: int = 1
) -> dict[str, list[str]]:
    """The part of named clips or stacks that belongs to `split`.

    Whole groups are held out, since neighbouring frames are nearly copies. With too few groups for
    that, the end of each one is held out, in parts of at least `shortest` images.
    """
    first_name = _first_names(groups)
    distinct = {name: images for name, images in groups.items() if first_name[name] == name}
    held_out = {name for name in distinct if _position(name) < val_share}
    cuts = {name: 0 if name in held_out else len(images) for name, images in distinct.items()}
    if len(held_out) in (0, len(distinct)):
        cuts = _cut_few_groups(distinct, val_share, shortest)
    cuts = {name: cuts[first_name[name]] for name in groups}
    parts = {
        name: images[: cuts[name]] if split == "train" else images[cuts[name] :]
        for name, images in groups.items()
    }
    return {name: images for name, images in parts.items() if images}


def _first_names(groups: Mapping[str, list[str]]) -> dict[str, str]:
    """Maps each group's name to the first name of a group with the same contents."""
    if run_rules.has_first_rules():
        return {name: name for name in groups}
    places = {name: [file_and_page(image) for image in groups[name]] for name in sorted(groups)}
    original = originals({file for pages in places.values() for file, _ in pages})
    first: dict[tuple, str] = {}
    return {
        name: first.setdefault(tuple((original[file], page) for file, page in pages), name)
        for name, pages in places.items()
    }


def _cut_few_groups(
    groups: Mapping[str, list[str]], val_share: float, shortest: int
) -> dict[str, int]:
    """For each group, the index at which its validation part starts."""
    cuts = {name: len(images) for name, images in groups.items()}
    long_groups = {name: length for name, length in cuts.items() if length >= 2 * shortest}
    for name, length in long_groups.items():
        held_out = max(round(val_share * length), shortest)
        cuts[name] = max(length - held_out, shortest)
    if not long_groups:
        if len(groups) < 2:
            raise InputError(
                "holding out data.val_share needs at least two images that differ, or ten frames. "
                "Set data.val.root instead. It can be the training folder, to validate on that."
            )
        cuts[min(groups, key=_position)] = 0
    return cuts


def _position(name: str) -> float:
    """A number from 0 to 1 that depends on nothing but the name."""
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8]) / 2**64
