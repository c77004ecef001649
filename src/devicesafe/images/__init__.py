"""Reads folders of images, clips and masks for a dataset. It needs the extra `images`.

dataset.py      `ImageDataset`, which keeps a folder's books, so that a subclass only makes samples
clips/          `ClipDataset`, for frames, stacks and videos
masks/          `MaskDataset`, for images with their masks
pair_dataset.py `PairDataset`, for inputs with their targets
folders.py      finds the images in a folder
pictures.py     reads an image to the same tensor, however it was saved
decoding/       the file formats, and the cache
depth.py        infers how many bits a training set uses
crops.py        crops and flips
levels.py       reads a setting on the scale of an image's values
splits.py       holds out a share of the files
copies.py       finds files with the same bytes
summary.py      describes what a dataset has found
writing.py      turns a prediction into an image
tiling.py       runs a network on a large image in tiles
run_rules.py    what a run and the readers tell each other
"""

# ruff: noqa: E402 (the extra is checked before it is imported)

from ..installation import require_extra

require_extra("images", "numpy", "PIL", "filelock")

from .clips.dataset import ClipDataset
from .crops import Crop
from .dataset import ImageDataset
from .folders import find_images
from .levels import grey_level
from .masks.dataset import MaskDataset
from .pair_dataset import PairDataset
from .pictures import Pixels, ValueRange, load_pixels, read_picture
from .splits import split_images
from .summary import Summary
from .tiling import tiled
from .writing import to_image

__all__ = [
    "ClipDataset",
    "Crop",
    "ImageDataset",
    "MaskDataset",
    "PairDataset",
    "Pixels",
    "Summary",
    "ValueRange",
    "find_images",
    "grey_level",
    "load_pixels",
    "read_picture",
    "split_images",
    "tiled",
    "to_image",
]
