"""Finds the images in a folder."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..failures import InputError
from .decoding.formats import IMAGES, pages_of
from .decoding.names import relative_name

SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")


def find_images(root: str | Path) -> list[str]:
    """Each image under `root`. A stack gives a path for each of its pages: `cells.tif/000007`."""
    return [page for file in find_image_files(root) for page in pages_of(file)]


def find_image_files(root: str | Path) -> list[str]:
    """The image files under `root`, as strings, which take a fraction of a `Path`'s memory."""
    root = Path(root).expanduser()
    found = [file for folder in walk(root) for file in folder if is_picture(file)]
    if not found:
        raise InputError(f"there are no pictures ({' '.join(IMAGES)}) in {root}.")
    return found


def is_picture(file: str) -> bool:
    return file.lower().endswith(IMAGES)


def walk(root: Path) -> Iterator[list[str]]:
    """Each folder's visible files in natural order, which is the same on every machine.

    A folder that links make visible under several names counts once, by its own name if it can.
    """
    folders = list(walk_all_links(root))
    inside, chosen = root.resolve(), dict[Path, Path]()
    for folder, _ in folders:
        target = folder.resolve()
        if target not in chosen or target == inside / folder.relative_to(root):
            chosen[target] = folder
    kept = set(chosen.values())
    return (files for folder, files in folders if folder in kept)


def walk_all_links(root: Path, parents: tuple[Path, ...] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files, under every name that it has."""
    if root.is_file():
        yield root, [str(root)]
        return
    if root.resolve() in parents:  # a link back up
        return
    files: list[str] = []
    folders: list[str] = []
    try:
        for entry in os.scandir(root):
            if not entry.name.startswith(".") and entry.name not in SYSTEM_FOLDERS:
                (folders if entry.is_dir() else files).append(entry.name)
    except OSError as error:
        raise InputError(f"cannot read the folder {root}: {error.strerror}.") from None
    yield root, [os.path.join(root, name) for name in sorted(files, key=_natural)]
    for name in sorted(folders, key=_natural):
        yield from walk_all_links(root / name, (*parents, root.resolve()))


def _natural(name: str) -> str:
    """A sort key by which frame2 goes before frame10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name.lower()) + "\0" + name


def by_name(files: Iterable[str], folder: Path, suffix: str = "") -> dict[str, str]:
    """Each file by its name below the folder, without extension and `suffix`, for pairing."""
    named: dict[str, str] = {}
    for file in files:
        name = relative_name(file, folder).removesuffix(suffix)
        if named.setdefault(name, file) != file:
            raise InputError(f"{named[name]} and {file} share a name, so they cannot be paired.")
    return named
