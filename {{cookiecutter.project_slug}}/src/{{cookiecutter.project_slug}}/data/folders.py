"""Finds the pictures in a folder, without opening any."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError

PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")


def find_pictures(root: str | Path) -> list[str]:
    """As strings, which take a fraction of a `Path`'s memory."""
    root = Path(root).expanduser()
    found = [file for files in walk(root) for file in files if is_picture(file)]
    if not found:
        raise InputError(f"there are no pictures ({' '.join(PICTURES)}) in {root}.")
    return found


def is_picture(file: str) -> bool:
    return file.lower().endswith(PICTURES)


def walk(root: Path, parents: tuple[Path, ...] = ()) -> Iterator[list[str]]:
    """Each folder's visible files in natural order, which is the same on every machine."""
    if root.is_file():
        yield [str(root)]
        return
    if root.resolve() in parents:  # a link back up
        return
    files: list[str] = []
    folders: list[str] = []
    try:
        for entry in os.scandir(root):
            if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "@eaDir"):
                (folders if entry.is_dir() else files).append(entry.name)
    except OSError as error:
        raise InputError(f"cannot read the folder {root}: {error.strerror}.") from None
    yield [os.path.join(root, name) for name in sorted(files, key=_natural)]
    for name in sorted(folders, key=_natural):
        yield from walk(root / name, (*parents, root.resolve()))


def _natural(name: str) -> str:
    """frame2 goes before frame10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name.lower()) + "\0" + name
