"""Reads TIFF files with tifffile. Pillow misreads deep colour, planes and inverted grey."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPageSeries

from ...errors import InputError
from . import pillow
from .raster import UPRIGHT, Raster, check_size

GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)
IMAGE_AXES = "YXSC"  # tifffile's letters for height, width, samples and channels


def count_pages(path: str) -> int:
    with _open(path) as file:
        return sum(map(_length, _stacks(file)))


def count_slices(path: str) -> int:
    """How many consecutive images belong to one time point, such as the depths of a volume."""
    with _open(path) as file:
        stack, *others = _stacks(file)
        if others or "T" not in stack.axes:
            return 1
        return _length(stack, first_axis=stack.axes.index("T") + 1)


def read(path: str, page: int, max_pixels: int) -> Raster:
    with _open(path) as file:
        index = page
        for stack in _stacks(file):
            if index < _length(stack):
                break
            index -= _length(stack)
        else:
            raise EOFError(f"it has no image {page}")
        tags = stack.keyframe
        if tags.photometric not in (*GREY, PHOTOMETRIC.RGB):  # Pillow converts CMYK and YCbCr
            return pillow.read(path, page, max_pixels)
        check_size(path, tags.imagewidth * tags.imagelength, max_pixels)
        raster = _as_raster(path, _values(stack, index), tags)
        raster.orientation = int(tags.tags.valueof("Orientation", UPRIGHT))
        return raster


@contextlib.contextmanager
def _open(path: str) -> Iterator[tifffile.TiffFile]:
    """Takes a file's own pages, where OME metadata would join it with its neighbours."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tifffile.TiffFile(path))
        if file.is_ome and any(series.is_multifile for series in file.series):
            file = stack.enter_context(tifffile.TiffFile(path, is_ome=False))
        yield file


def _stacks(file: tifffile.TiffFile) -> list[TiffPageSeries]:
    """The file's series of images, without thumbnails."""
    return [series for series in file.series if not series.keyframe.is_reduced] or file.series[:1]


def _length(stack: TiffPageSeries, first_axis: int = 0) -> int:
    sizes = zip(stack.axes[first_axis:], stack.shape[first_axis:], strict=True)
    count = math.prod(size for axis, size in sizes if axis not in IMAGE_AXES)
    return 1 if _has_a_page_per_row(stack) else count


def _has_a_page_per_row(stack: TiffPageSeries) -> bool:
    """Whether it is an array [H, W, channels] that tifffile wrote without knowing that."""
    return (
        stack.ndim == 3 and stack.keyframe.ndim == 2 and stack.shape[2] <= 16 < min(stack.shape[:2])
    )


def _values(stack: TiffPageSeries, index: int) -> np.ndarray:
    """One image of a stack as [H, W, channels]. Its channels may lie on several pages."""
    if _has_a_page_per_row(stack):
        return stack.asarray()
    tags = stack.keyframe
    page_count = stack.size // tags.size
    numbers: np.ndarray = np.arange(page_count)
    if "C" in stack.axes and (position := stack.axes.index("C")) < stack.axes.index("Y"):
        channels, outer = stack.shape[position], math.prod(stack.shape[:position])
        if page_count % (outer * channels) == 0:
            numbers = numbers.reshape(outer, channels, -1).swapaxes(1, 2).reshape(-1, channels)
    planes = []
    for number in np.atleast_1d(numbers[index]).tolist():
        if stack.is_truncated:  # ImageJ describes only the first page of a stack over 4 GB
            page = stack.asarray(out="memmap").reshape(page_count, -1)[number]
        else:
            page = stack.asarray(key=number)
        planar, _, height, width, interleaved = tags.shaped
        page = page.reshape(planar, height, width, interleaved)
        planes.append(np.moveaxis(page, 0, -1).reshape(height, width, -1))
    return np.concatenate(planes, axis=2)


def _as_raster(path: str, values: np.ndarray, tags: tifffile.TiffPage) -> Raster:
    alpha = None
    if {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA} & set(tags.extrasamples[-1:]):
        values, alpha = values[..., :-1], values[..., -1]
    if tags.photometric == PHOTOMETRIC.RGB:
        values = values[..., :3]
    if values.shape[2] == 2:  # as in fluorescence microscopy: red and green
        values = np.dstack([values, np.zeros_like(values[..., 0])])
    if values.shape[2] > 3:
        raise InputError(
            f"{path} has {values.shape[2]} channels, but the example reads up to three. "
            "Save three of them, or read the file with tifffile in a dataset of your own."
        )
    raster = Raster(values, alpha, white_is_zero=tags.photometric == PHOTOMETRIC.MINISWHITE)
    raster.lossy = tags.compression == COMPRESSION.JPEG
    if tags.photometric == PHOTOMETRIC.PALETTE and tags.colormap is not None:
        colours = tags.colormap.T
        raster.palette = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
    elif values.dtype.kind == "u" and tags.bitspersample in range(2, 8 * values.itemsize):
        raster.maximum = 2**tags.bitspersample - 1
    return raster
