"""The denoising task as one would write it in plain PyTorch. It imports nothing of the project."""

import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset

CROP = 64


def random_window(image: Image.Image) -> tuple[int, int, int, int]:
    left, top = (random.randint(0, length - CROP) for length in image.size)
    return left, top, left + CROP, top + CROP


class PillowCrops(Dataset):
    """Opens a file for each sample, and converts only the crop to float."""

    def __init__(self, root: str) -> None:
        self.files = sorted(Path(root).iterdir())

    def __len__(self) -> int:
        return 256

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        with Image.open(self.files[index % len(self.files)]) as image:
            pixels = np.array(image.crop(random_window(image)).convert("RGB"))
        clean = torch.from_numpy(pixels).permute(2, 0, 1)[torch.randperm(3)].contiguous() / 255
        if random.random() < 0.5:
            clean = clean.flip(2)
        return clean + 0.1 * torch.randn_like(clean), clean


class PlainDenoiser(nn.Module):
    """The default network's layers, in torch's default memory layout."""

    def __init__(self) -> None:
        super().__init__()
        self.down1, self.down2, self.bottom = _block(3, 16), _block(16, 32), _block(32, 64)
        self.narrow2, self.up2 = nn.Conv2d(64, 32, 1), _block(32, 32)
        self.narrow1, self.up1 = nn.Conv2d(32, 16, 1), _block(16, 16)
        self.out = nn.Conv2d(16, 3, 1)

    def forward(self, noisy: Tensor) -> Tensor:
        skip1 = self.down1(noisy - 0.5)
        skip2 = self.down2(F.max_pool2d(skip1, 2))
        x = self.bottom(F.max_pool2d(skip2, 2))
        x = self.up2(skip2 + F.interpolate(self.narrow2(x), scale_factor=2))
        x = self.up1(skip1 + F.interpolate(self.narrow1(x), scale_factor=2))
        return noisy + self.out(x)


def _block(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(out_channels, out_channels, 3, padding=1),
        nn.ReLU(inplace=True),
    )
