"""Names images. The path `cells.tif/000007` is image 7 of the stack `cells.tif`."""

import os
import unicodedata
from pathlib import Path

TIFF = (".tif", ".tiff")
VIDEOS = (".mp4", ".mov", ".avi", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv")
STACKS = (*TIFF, ".gif", *VIDEOS)


def file_and_page(path: str) -> tuple[str, int]:
    if path[-1:].isdecimal():
        file, name = os.path.split(path)
        if name.isdecimal() and file.lower().endswith(STACKS) and os.path.isfile(file):
            return file, int(name)
    return path, 0


def relative_name(path: str, root: Path) -> str:
    """The name of an image's file below `root`, without extension, and alike on every system."""
    file, prefix = file_and_page(path)[0], os.path.join(root, "")
    name = os.path.splitext(file.removeprefix(prefix))[0].replace(os.sep, "/")
    return unicodedata.normalize("NFC", name)  # macOS spells accents in its own way
