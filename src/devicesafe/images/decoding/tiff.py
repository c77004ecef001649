"""Reads TIFF files with tifffile. Pillow misreads deep colour, planes and inverted grey."""

import bisect
import contextlib
import io
import itertools
import json
import math
import re
import threading
from collections.abc import Iterator

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffPageSeries

from ...failures import InputError
from . import pillow
from .raster import UPRIGHT, Raster, check_pages, check_size, version_of

GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)
IMAGE_AXES = "YXSC"  # tifffile's letters for height, width, samples and channels
BYTES_PER_PIXEL = 16  # of RGBA in float32. With the limit on pixels, it limits the decoded bytes
LONG_STACK = 16  # images. The contents of such a file are parsed only once


class Contents:
    """A file's series of images, without thumbnails. Parsing them visits every page."""

    def __init__(self, path: str) -> None:
        self.version, self.lock = version_of(path), threading.Lock()
        with _open(path) as self.file:
            series = _series(self.file)
            self.stacks = [each for each in series if not each.keyframe.is_reduced] or series[:1]
            # The number of each stack's first image, and then the number of images.
            self.starts = [0, *itertools.accumulate(map(_length, self.stacks))]
            check_pages(path, self.starts[-1])
            if any(_lacks_pages(stack, self.file) for stack in self.stacks):
                raise EOFError("it is too short for the pages that it claims")

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        """The file is closed between reads, since forked workers would share its position."""
        with self.lock, self.file:
            self.file.filehandle.open()
            yield


_long_stacks: dict[str, Contents] = {}


def count_pages(path: str) -> int:
    return _contents(path).starts[-1]


def count_slices(path: str) -> int:
    """How many consecutive images belong to one time point, such as the depths of a volume."""
    stack, *others = _contents(path).stacks
    if others or "T" not in stack.axes:
        return 1
    return _length(stack, first_axis=stack.axes.index("T") + 1)


def read(path: str, page: int, max_pixels: int) -> Raster:
    contents = _contents(path)
    if page >= contents.starts[-1]:
        raise EOFError(f"it has no image {page}")
    number = bisect.bisect(contents.starts, page) - 1
    stack, index = contents.stacks[number], page - contents.starts[number]
    tags = stack.keyframe
    _check_limits(path, stack, max_pixels)
    with contents.reopened():
        if tags.photometric in GREY or _decodes_to_rgb(tags):
            raster = _as_raster(_values(stack, index), tags)
        elif tags.photometric == PHOTOMETRIC.SEPARATED and tags.dtype == np.uint8:
            inks = _values(stack, index)[..., :4]
            image = Image.frombytes("CMYK", inks.shape[1::-1], inks.tobytes())
            raster = Raster(np.asarray(image.convert("RGB")))
        elif (frame := stack[index]) and not frame.is_subifd:  # Pillow converts other colours
            return pillow.read(path, frame.index, max_pixels)
        else:
            raise ValueError("its colour space is not supported")
        raster.orientation = int(tags.tags.valueof("Orientation", UPRIGHT))
    return raster


def _contents(path: str) -> Contents:
    contents = _long_stacks.get(path)
    if contents is None or contents.version != version_of(path):
        contents = Contents(path)
        if contents.starts[-1] >= LONG_STACK:
            _long_stacks[path] = contents
    return contents


@contextlib.contextmanager
def _open(path: str) -> Iterator[tifffile.TiffFile]:
    """Takes a file's own pages, where OME metadata would join it with its neighbours."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tifffile.TiffFile(path))
        if file.is_ome:
            check_pages(path, _pages_claimed(file.ome_metadata or ""))
            if any(series.is_multifile for series in file.series):
                file = stack.enter_context(tifffile.TiffFile(path, is_ome=False))
        yield file


def _series(file: tifffile.TiffFile) -> list[TiffPageSeries]:
    """Images that were appended one by one are a series each. tifffile would compare all pairs."""
    appended = []
    for page in (each.aspage() for each in file.pages):
        if page.description != json.dumps({"shape": page.shape}) or page.subifds:
            return file.series
        appended.append(TiffPageSeries([page]))
    return appended


def _lacks_pages(stack: TiffPageSeries, file: tifffile.TiffFile) -> bool:
    if stack.is_truncated:
        return stack.nbytes > file.filehandle.size
    return stack.kind in ("imagej", "ome", "shaped") and len(stack) > len(file.pages)


def _pages_claimed(ome_xml: str) -> int:
    """tifffile makes a list of all these pages, whether the file has them or not."""
    images = re.findall(r"<(?:\w+:)?Pixels\s[^>]*", ome_xml)
    sizes = [re.findall(r"Size[ZCT]\s*=\s*.(\d+)", image) for image in images]
    numbers = re.findall(r"(?:PlaneCount|NumPlanes)\s*=\s*.(\d+)", ome_xml)
    return max(sum(math.prod(map(int, each)) for each in sizes), sum(map(int, numbers)))


def _decodes_to_rgb(tags: tifffile.TiffPage) -> bool:
    if tags.photometric == PHOTOMETRIC.YCBCR:
        return tags.compression == COMPRESSION.JPEG and tags.planarconfig == PLANARCONFIG.CONTIG
    return tags.photometric == PHOTOMETRIC.RGB


def _check_limits(path: str, stack: TiffPageSeries, max_pixels: int) -> None:
    """Refuses by the header alone, since a few kilobytes can decode to many gigabytes."""
    tags = stack.keyframe
    height, width = stack.shape[:2] if _has_a_page_per_row(stack) else tags.shaped[2:4]
    check_size(path, height * width, max_pixels)
    values = stack.size // _length(stack)
    channels = values // (height * width) - _has_alpha(tags)
    if tags.photometric in GREY and channels > 3:
        raise InputError(
            f"{path} has {channels} channels, but the example reads up to three. "
            "Save three of them, or read the file with tifffile in a dataset of your own."
        )
    # A page and a tile are decoded whole, and either can be larger than the image.
    decoded = max(values, tags.size, math.prod(tags.chunks)) * stack.dtype.itemsize
    if decoded > (limit := BYTES_PER_PIXEL * max_pixels):
        raise InputError(f"{path} decodes to more than {limit:,} bytes: shrink it or tile it.")


def _check_embedded_images(page: tifffile.TiffPage | tifffile.TiffFrame | None) -> None:
    """A strip or a tile in a format such as JPEG decodes to the size in its own header."""
    if page is None or page.keyframe is None or page.compression not in TIFF.IMAGE_COMPRESSIONS:
        return
    most = 16 * max(math.prod(page.chunks), 256)  # encoders pad it to whole blocks
    file = page.parent.filehandle
    for offset, length in zip(page.dataoffsets, page.databytecounts, strict=False):
        file.seek(offset)
        with contextlib.suppress(OSError), pillow.ignoring_size():
            width, height = Image.open(io.BytesIO(file.read(min(length, file.size)))).size
            if width * height > most:
                raise ValueError("a strip or a tile is larger than its header says")


def _has_alpha(tags: tifffile.TiffPage) -> bool:
    return bool({EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA} & set(tags.extrasamples[-1:]))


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
    numbers = [index]
    if "C" in stack.axes and (position := stack.axes.index("C")) < stack.axes.index("Y"):
        channels, outer = stack.shape[position], math.prod(stack.shape[:position])
        if page_count % (outer * channels) == 0:
            inner = page_count // (outer * channels)  # the pages between one channel and the next
            first = index // inner * inner * channels + index % inner
            numbers = [first + channel * inner for channel in range(channels)]
    planes = []
    for number in numbers:
        if stack.is_truncated:  # ImageJ describes only the first page of a stack over 4 GB
            page = stack.asarray(out="memmap").reshape(page_count, -1)[number]
        else:
            _check_embedded_images(stack[number])
            page = stack.asarray(key=number)
        planar, _, height, width, interleaved = tags.shaped
        page = page.reshape(planar, height, width, interleaved)
        planes.append(np.moveaxis(page, 0, -1).reshape(height, width, -1))
    return np.concatenate(planes, axis=2)


def _as_raster(values: np.ndarray, tags: tifffile.TiffPage) -> Raster:
    alpha = None
    if _has_alpha(tags):
        values, alpha = values[..., :-1], values[..., -1]
    values = values[..., :3]  # RGB may have further samples
    if values.shape[2] == 2:  # as in fluorescence microscopy: red and green
        values = np.dstack([values, np.zeros_like(values[..., 0])])
    raster = Raster(values, alpha, white_is_zero=tags.photometric == PHOTOMETRIC.MINISWHITE)
    raster.lossy = tags.compression == COMPRESSION.JPEG
    if tags.photometric == PHOTOMETRIC.PALETTE and tags.colormap is not None:
        colours = tags.colormap.T
        raster.palette = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
    elif values.dtype.kind == "u" and tags.bitspersample in range(2, 8 * values.itemsize):
        raster.maximum = 2**tags.bitspersample - 1
    return raster
