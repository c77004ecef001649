"""Mosaics of the sample images, which compress and decode as photographs do."""

import functools
import itertools
import random
from pathlib import Path

from PIL import Image

from .projects import project

SIZE_2K = (2040, 1356)  # as in the DIV2K data set
COUNT = 8


def mosaic(files: list[Path], size: tuple[int, int], seed: int) -> Image.Image:
    """Fills the image with randomly placed squares of the files, at their own resolution."""
    generator, side = random.Random(seed), 128
    sources = [Image.open(file) for file in files]
    image = Image.new(sources[0].mode, size)
    for corner in itertools.product(range(0, size[0], side), range(0, size[1], side)):
        source = generator.choice(sources)
        left, top = (generator.randint(0, length - side) for length in source.size)
        image.paste(source.crop((left, top, left + side, top + side)), corner)
    return image


def photographs() -> list[Path]:
    return sorted((project("denoise") / "samples/train").glob("*.jpg"))


@functools.cache
def folder_of_2k_pngs() -> Path:
    """Holds images/ and masks/. The frames task reads images/ as one clip."""
    root = Path("2k").absolute()
    masks = sorted((project("segment") / "samples/train/masks").iterdir())
    for name, files in (("images", photographs()), ("masks", masks)):
        (root / name).mkdir(parents=True)
        for number in range(COUNT):
            mosaic(files, SIZE_2K, seed=number).save(root / name / f"{number}.png")
    return root
