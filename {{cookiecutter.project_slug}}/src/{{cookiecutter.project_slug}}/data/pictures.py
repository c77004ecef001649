"""Reads a picture to the same tensor however it was saved."""

import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import InputError

MAX_PIXELS = 64_000_000


def open_picture(path: str | Path) -> Image.Image:
    """Decoded, and turned upright."""
    too_large = InputError(f"{path} has more than {MAX_PIXELS:,} pixels: shrink it or tile it.")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as image,
        ):
            if image.width * image.height <= MAX_PIXELS:
                image.load()
                return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"cannot read the picture {path}: {error}.") from None
    raise too_large


def read_picture(path: str | Path) -> Tensor:
    """RGB as [3, H, W], from 0 to 1. Transparency is dropped."""
    image = open_picture(path)
    if image.mode.startswith(("I", "F")):  # deep grey, which Pillow's conversion would clip
        white = 1 if image.mode == "F" else 65535
        grey = np.asarray(image, dtype=np.float32) / white
        if not 0 <= grey.min() <= grey.max() <= 1:
            raise InputError(f"{path} has values outside 0 to {white}: save it in 8 or 16 bits.")
        return torch.from_numpy(grey).expand(3, -1, -1)
    if image.mode != "RGB":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = np.asarray(image)[..., :3] / np.float32(255)
    return torch.from_numpy(pixels).permute(2, 0, 1)


def to_image(picture: Tensor) -> Image.Image:
    pixels = (picture.float().clamp(0, 1) * 255).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())
