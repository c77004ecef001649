"""The base class of a dataset that makes its samples from the images in a folder."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from .crops import Crop
from .folders import find_images
from .pictures import Pixels, ValueRange, load_pixels, read_picture
from .splits import split_images
from .summary import Summary, describe_skipped, summarize_images
from .writing import Picture, to_image


class ImageDataset(Dataset):
    """The images under `root`. A subclass adds `__getitem__`, which calls `read_crop`.

    A few images are repeated, with other crops, until an epoch has `min_samples`. The engine calls
    the other methods, to hold out files, to describe them, and for `predict`.
    """

    def __init__(
        self, root: str | Path, crop: Crop, min_samples: int = 1, value_range: ValueRange = None
    ) -> None:
        self.root, self.crop = Path(root).expanduser(), crop
        self.min_samples, self.value_range = min_samples, value_range
        self.files = self.all_files = self._find_files()

    def __len__(self) -> int:
        return len(self.files) * self.repeats

    @property
    def repeats(self) -> int:
        return max(1, math.ceil(self.min_samples / (len(self.files) or 1)))

    def file_of(self, index: int) -> str:
        return self.files[index // self.repeats]

    def read_crop(self, index: int) -> Tensor:
        """A crop of the sample's image as RGB [3, H, W], from 0 to 1. It reads no other pixel."""
        image = load_pixels(self.file_of(index), self.value_range)
        (pixels,) = self.crop.cut_arrays(image.array)
        return image.to_tensor(pixels)

    def keep_split(self, split: str, val_share: float) -> None:
        self.files = split_images(self.all_files, self.root, split, val_share)

    def list_images(self) -> list[str]:
        return self.files

    def leave_out(self, images: Collection[str]) -> None:
        self.files = [file for file in self.files if file not in images]

    def summarize_files(self) -> Summary:
        summary = summarize_images(self.root, self.files, self.value_range)
        summary.lines += self._describe_further()
        return summary

    @staticmethod
    def find_inputs(source: Path) -> list[list[Path]]:
        return [[Path(file)] for file in find_images(source)]

    @staticmethod
    def read_input(files: list[Path], *, value_range: ValueRange = None) -> Tensor:
        return read_picture(files[0], value_range)

    @staticmethod
    def to_image(prediction: Any, *, like: Pixels | None = None) -> Picture:
        return to_image(prediction[0], like)

    def _find_files(self) -> list[str]:
        return find_images(self.root)

    def _describe_further(self) -> list[str]:
        return describe_skipped([self.root], self.all_files)
