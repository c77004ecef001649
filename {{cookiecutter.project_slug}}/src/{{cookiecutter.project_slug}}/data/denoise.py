import math
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from ..errors import InputError, warn
from .crops import Crop
from .folders import find_pictures
from .pictures import read_picture, to_image


class NoisyPictures(Dataset):
    """Pairs of (noisy, clean) from the pictures under `root`.

    A few pictures are repeated, with other crops and noise, until an epoch has `min_samples`.
    """

    def __init__(
        self,
        root: str,
        noise: float = 0.1,
        crop: int | None = 64,
        augment: bool = True,
        min_samples: int = 1,
    ) -> None:
        if noise < 0:
            raise InputError(f"noise must be at least 0, not {noise}.")
        if noise > 1:
            warn(f"noise={noise} drowns the picture: white is 1. Did you mean {noise / 255:.3g}?")
        self.files = find_pictures(root)
        self.noise, self.crop = noise, Crop(crop, augment)
        self.repeats = max(1, math.ceil(min_samples / len(self.files)))

    def __len__(self) -> int:
        return len(self.files) * self.repeats

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        (clean,) = self.crop(read_picture(self.files[index // self.repeats]))
        if self.crop.augment:
            clean = clean[torch.randperm(3)]  # or a few pictures would teach their own colours
        return clean + self.noise * torch.randn(clean.shape), clean

    @staticmethod
    def baseline(noisy: Tensor) -> Tensor:
        return noisy

    @staticmethod
    def preview(noisy: Tensor, prediction: Tensor, clean: Tensor) -> list[Tensor]:
        return [noisy, prediction, clean]

    @staticmethod
    def find_inputs(source: Path) -> list[list[Path]]:
        return [[Path(file)] for file in find_pictures(source)]

    @staticmethod
    def read_input(files: list[Path]) -> Tensor:
        return read_picture(files[0])

    @staticmethod
    def to_image(prediction: Tensor) -> Image.Image:
        return to_image(prediction[0])
