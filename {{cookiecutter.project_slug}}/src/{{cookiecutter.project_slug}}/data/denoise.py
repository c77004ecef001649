import math
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..errors import InputError
from ..sample_files import run_rules
from .crops import Crop
from .folders import find_images
from .pictures import Pixels, ValueRange, load_pixels, read_picture
from .splits import split_images
from .summary import Summary, describe_skipped, summarize_images
from .writing import Picture, to_image_like


class NoisyPictures(Dataset):
    """Pairs of (noisy, clean) crops of the images under `root`.

    `noise` is a standard deviation where white is 1, or a fraction such as "25/255".
    A few images are repeated, with other crops and noise, until an epoch has `min_samples`.
    """

    def __init__(
        self,
        root: str,
        noise: float | str = 0.1,
        crop: int | None = 64,
        augment: bool = True,
        min_samples: int = 1,
        value_range: ValueRange = None,
    ) -> None:
        self.root, self.crop = Path(root).expanduser(), Crop(crop, augment)
        self.noise = _parse_noise(noise)
        self.min_samples, self.value_range = min_samples, value_range
        self.all_files = find_images(root)
        self._use(self.all_files)

    def _use(self, files: list[str]) -> None:
        self.files, self.repeats = files, max(1, math.ceil(self.min_samples / (len(files) or 1)))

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
        self._use(split_images(self.all_files, self.root, split, val_share))

    def list_images(self) -> list[str]:
        return self.files

    def leave_out(self, images: Collection[str]) -> None:
        self._use([file for file in self.files if file not in images])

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
    def to_image(prediction: Tensor, *, like: Pixels | None = None) -> Picture:
        return to_image_like(prediction[0], like)


def _parse_noise(noise: float | str) -> float:
    amount, _, white = str(noise).partition("/")
    try:
        level = float(amount) / float(white or 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(
            f"noise must be a number, or a fraction like 25/255, not {noise}."
        ) from None
    if not 0 <= level < math.inf:
        raise InputError(f"noise must be at least 0, not {noise}.")
    if level > 1 and not white:
        run_rules.refuse(
            "noise",
            f"noise={noise} would drown the image, since white is 1. For grey levels, set "
            f"data.train.noise={noise}/255 (that is {level / 255:.3g}). If you do mean that much, "
            f"write {noise}/1 instead.",
        )
    return level
