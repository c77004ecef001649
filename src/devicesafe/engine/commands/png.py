"""Writes a PNG that names the program which made it."""

import io
from typing import IO

import numpy as np
from PIL import Image, PngImagePlugin

PNG_HEADER_BYTES = 33


def write_png(image: Image.Image | np.ndarray, file: IO[bytes], software: str) -> None:
    if isinstance(image, np.ndarray):
        import imagecodecs

        encoded = imagecodecs.png_encode(image)
    else:
        image.save(buffer := io.BytesIO(), "PNG")
        encoded = buffer.getvalue()
    file.write(encoded[:PNG_HEADER_BYTES])
    PngImagePlugin.putchunk(file, b"tEXt", b"Software\0" + software.encode())
    file.write(encoded[PNG_HEADER_BYTES:])
