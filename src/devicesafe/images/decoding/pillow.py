"""Reads the formats that Pillow knows."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from .raster import UPRIGHT, Raster, check_size

LOSSY = ("JPEG", "MPO", "AVIF", "HEIF")
# A binary PGM or PPM file: its kind, width, height and maximum, with comments between them.
PNM_HEADER = re.compile(rb"(P[56])" + rb"(?:\s|#[^\n]*\n)+(\d+)" * 3 + rb"\s")


@contextlib.contextmanager
def opened(path: str, max_pixels: int, page: int = 0) -> Iterator[Image.Image]:
    """Refuses a huge image before it is decoded, by our limit in place of Pillow's."""
    if Image.MAX_IMAGE_PIXELS and max_pixels > 2 * Image.MAX_IMAGE_PIXELS:  # where Pillow refuses
        Image.MAX_IMAGE_PIXELS = max_pixels
    try:
        with (
            ignoring_size(),
            open(path, "rb") as file,  # given a name, Pillow scrambles some rotated TIFFs
            Image.open(file) as image,
        ):
            if page:
                image.seek(page)
            check_size(path, image.width * image.height, max_pixels)
            image.load()
            yield image
    except Image.UnidentifiedImageError:
        raise ValueError("it is not in a known image format") from None
    except Image.DecompressionBombError:
        check_size(path, max_pixels + 1, max_pixels)


def ignoring_size() -> warnings.catch_warnings:
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)


def count_pages(path: str) -> int:
    with Image.open(path) as image:
        return getattr(image, "n_frames", 1)


def read(path: str, page: int, max_pixels: int) -> Raster:
    with open(path, "rb") as file:
        header = file.read(1024)
    if (pnm := PNM_HEADER.match(header)) and int(pnm[4]) > 255:
        return _read_16_bit_pnm(path, pnm, max_pixels)
    with opened(path, max_pixels, page) as image:
        # Pillow keeps only the upper 8 bits of these.
        if image.format == "PNG" and header[24] == 16 and image.mode in ("RGB", "RGBA", "LA"):
            raster = _read_16_bit_png(path)
        elif image.format == "HEIF" and image.info["bit_depth"] > 8:
            raster = _read_deep_heic(path)
        elif image.format == "AVIF" and (bits := _avif_bits(header)) > 8:
            raster = _read_deep_avif(path, bits)
        else:
            raster = _as_raster(image)
        raster.lossy = image.format in LOSSY or header[8:16] == b"WEBPVP8 "
        raster.orientation = image.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
    return raster


def _as_raster(image: Image.Image) -> Raster:
    if image.mode in ("P", "PA"):
        palette = np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
        alpha = np.asarray(image.convert("RGBA"))[..., 3] if image.has_transparency_data else None
        return Raster(np.atleast_3d(np.asarray(image))[..., :1], alpha, palette)
    if image.mode not in ("1", "L", "LA", "RGB", "RGBA") and image.mode[0] not in "IF":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return _split_alpha(np.atleast_3d(np.asarray(image)))


def _read_16_bit_png(path: str) -> Raster:
    import imagecodecs

    return _split_alpha(imagecodecs.png_decode(Path(path).read_bytes()))


def _read_deep_heic(path: str) -> Raster:
    import pillow_heif

    file = pillow_heif.open_heif(path, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    raster = _split_alpha(np.atleast_3d(np.array(file)))
    return replace(raster, maximum=2 ** file.info["bit_depth"] - 1)


def _avif_bits(header: bytes) -> int:
    """Reads the flags high_bitdepth and twelve_bit from the codec's configuration box."""
    flags = int.from_bytes(header.partition(b"av1C")[2][2:3])
    return 12 if flags & 0x20 else 10 if flags & 0x40 else 8


def _read_deep_avif(path: str, bits: int) -> Raster:
    import imagecodecs

    values = imagecodecs.avif_decode(Path(path).read_bytes(), index=0)
    return replace(_split_alpha(np.atleast_3d(values)), maximum=2**bits - 1)


def _read_16_bit_pnm(path: str, header: re.Match[bytes], max_pixels: int) -> Raster:
    """Pillow would rescale the values, and cut colours to 8 bits."""
    width, height, maximum = map(int, header.groups()[1:])
    check_size(path, width * height, max_pixels)
    channels = 1 if header[1] == b"P5" else 3
    values = np.fromfile(path, ">u2", width * height * channels, offset=header.end())
    return Raster(values.reshape(height, width, channels).astype(np.uint16), maximum=maximum)


def _split_alpha(values: np.ndarray) -> Raster:
    if values.shape[2] in (2, 4):
        return Raster(values[..., :-1], alpha=values[..., -1])
    return Raster(values)
