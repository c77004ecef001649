import math
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from ..errors import InputError, warn
from . import pictures
from .crops import Crop
from .folders import find_images
from .pictures import ValueRange, load_pixels, read_picture
from .splits import split_images
from .summary import Summary, describe_skipped, summarize_images


class NoisyPictures(Dataset):
    """Pairs of (noisy, clean) crops of the images under `root`.

    A few images are repeated, with other crops and noise, until an epoch has `min_samples`.
    """

    def __init__(
        self,
        root: str,
        noise: float = 0.1,
        crop: int | None = 64,
        augment: bool = True,
        min_samples: int = 1,
        value_range: ValueRange = None,
    ) -> None:
        if noise < 0:
            raise InputError(f"noise must be at least 0, not {noise}.")
        if noise > 1:
            warn(f"noise={noise} drowns the image: white is 1. Did you mean {noise / 255:.3g}?")
        self.root, self.noise, self.crop = Path(root).expanduser(), noise, Crop(crop, augment)
        self.min_samples, self.value_range = min_samples, value_range
        self.files = self.all_files = find_images(root)
        self.repeats = max(1, math.ceil(min_samples / len(self.files)))

    def __len__(self) -> int:
        return len(self.files) * self.repeats

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = load_pixels(self.files[index // self.repeats], self.value_range)
        (pixels,) = self.crop.cut_arrays(image.array)
        clean = image.to_tensor(pixels)
        if self.crop.augment:  # shuffle the channels, so that a few images do not teach their hues
            clean = clean[torch.randperm(3)]
        return clean + self.noise * torch.randn(clean.shape), clean

    # The remaining methods are optional. `__init__.py` says what calls each.

    def keep_split(self, split: str, val_share: float) -> None:
        self.files = split_images(self.all_files, self.root, split, val_share)
        self.repeats = max(1, math.ceil(self.min_samples / len(self.files)))

    def summarize_files(self) -> Summary:
        summary = summarize_images(self.root, self.files, self.value_range)
        summary.lines += describe_skipped([self.root], self.all_files)
        return summary

    @staticmethod
    def baseline(noisy: Tensor) -> Tensor:
        return noisy

    @staticmethod
    def preview(noisy: Tensor, prediction: Tensor, clean: Tensor) -> list[Tensor]:
        return [noisy, prediction, clean]

    @staticmethod
    def find_inputs(source: Path) -> list[list[Path]]:
        return [[Path(file)] for file in find_images(source)]

    @staticmethod
    def read_input(files: list[Path], *, value_range: ValueRange = None) -> Tensor:
        return read_picture(files[0], value_range)

    @staticmethod
    def to_image(prediction: Tensor) -> Image.Image:
        return pictures.to_image(prediction[0])
