"""Which files are images, and which reader each one needs.

A TIFF stack, an animated GIF or a video is treated as a folder of numbered images: the path
`cells.tif/000007` names image 7 of `cells.tif`.
"""

import contextlib
import importlib
import os
from collections.abc import Iterator
from types import ModuleType

from ...failures import InputError
from . import gif, pillow
from .names import STACKS, TIFF, VIDEOS, file_and_page
from .raster import Raster

HEIC = (".heic", ".heif")
IMAGES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    *TIFF,
    *HEIC,
)

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
EXTRAS = {"av": "[video]", "pillow_heif": "[heic]", "tifffile": "", "imagecodecs": ""}


def pages_of(file: str) -> list[str]:
    """The path of each image in a file. For most files that is the file's own."""
    if not file.lower().endswith(STACKS + HEIC):
        return [file]
    with naming_the_file(file):
        register_heic(file)  # so that a missing library shows before training
        count = _reader(file).count_pages(file) if file.lower().endswith(STACKS) else 1
    return [file] if count <= 1 else [os.path.join(file, f"{page:06}") for page in range(count)]


def sequences_of(file: str) -> list[list[str]]:
    """A file's images as sequences in time. A stack of volumes has one for each depth."""
    pages = pages_of(file)
    if len(pages) == 1:
        return [pages]
    with naming_the_file(file):
        reader = _reader(file)
        slices = reader.count_slices(file) if hasattr(reader, "count_slices") else 1
    return [pages[start::slices] for start in range(slices)]


def read_raster(path: str, max_pixels: int) -> Raster:
    file, page = file_and_page(path)
    with naming_the_file(path):
        return _reader(file).read(file, page, max_pixels)


@contextlib.contextmanager
def naming_the_file(path: str) -> Iterator[None]:
    """Reports a decoder's failure as bad input. Each library has its own kinds of exception."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
            command = f'pip install -e ".{EXTRAS[error.name]}"'
            raise InputError(f"reading {path} needs {error.name}: {command}") from None
        raise InputError(f"cannot read the picture {path}: {error}.") from None


def register_heic(file: str) -> None:
    if file.lower().endswith(HEIC):
        import pillow_heif

        pillow_heif.register_heif_opener()


def _reader(file: str) -> ModuleType:
    """Imports a reader's library only when a file needs it."""
    if file.lower().endswith(VIDEOS):
        return importlib.import_module(".video", __package__)
    with open(file, "rb") as stream:
        signature = stream.read(4)
    if signature in TIFF_SIGNATURES:
        return importlib.import_module(".tiff", __package__)
    register_heic(file)
    return gif if signature == b"GIF8" else pillow
