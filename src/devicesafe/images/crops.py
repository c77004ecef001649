"""Crops and flips. They draw from torch's global generator, which is seeded for each sample."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..failures import InputError


@dataclass
class Crop:
    """With `augment`, a random square of `size`, flipped half of the time.

    Without, the middle of the image, up to `size` on each side. None keeps the whole image.
    Pixels are copied and never interpolated, so masks keep their classes.

    Images may be whole multiples of the smallest one, as in super-resolution. All then show the
    same part of the scene, and `size` counts the pixels of the smallest.
    """

    size: int | None
    augment: bool

    def __post_init__(self) -> None:
        if self.size is not None and self.size < 1:
            raise InputError(f"crop must be at least 1, not {self.size}.")

    def __call__(self, *pictures: Tensor) -> list[Tensor]:
        """Cuts the same window from tensors [..., H, W]."""
        windows = self._choose_windows([picture.shape[-2:] for picture in pictures])
        return [
            picture[..., rows[:, None], columns]
            for picture, (rows, columns) in zip(pictures, windows, strict=True)
        ]

    def cut_arrays(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Cuts the same window from arrays [H, W, ...], and reads no other pixel of them."""
        windows = self._choose_windows([array.shape[:2] for array in arrays])
        crops = []
        for array, (rows, columns) in zip(arrays, windows, strict=True):
            top, left = rows[0], min(columns[0], columns[-1])
            part = array[top : top + len(rows), left : left + len(columns)]
            crops.append(part.take(rows - top, axis=0).take(columns - left, axis=1))
        return crops

    def _choose_windows(self, sizes: list[tuple[int, ...]]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The rows and the columns to keep of each image."""
        height, width = min(sizes)
        top, left = self._choose_start(height), self._choose_start(width)
        is_flipped = self.augment and torch.rand(()).item() < 0.5
        windows = {}
        for size in set(sizes):
            if size[0] % height or size[1] % width:
                raise InputError(
                    f"cannot crop images of {width} x {height} and {size[1]} x {size[0]} pixels "
                    "alike: resize one, so that its sides are whole multiples of the other's."
                )
            rows = self._indices(top, height, scale=size[0] // height)
            columns = self._indices(left, width, scale=size[1] // width)
            windows[size] = rows, columns[::-1].copy() if is_flipped else columns
        return [windows[size] for size in sizes]

    def _choose_start(self, length: int) -> int:
        spare = max(length - (self.size or length), 0)
        return int(torch.randint(spare + 1, ())) if self.augment else spare // 2

    def _indices(self, start: int, length: int, scale: int) -> np.ndarray:
        """The rows or the columns to keep of an image that has `scale` times `length` of them."""
        size = self.size or length
        indices = np.arange(start * scale, (start + min(size, length)) * scale)
        if self.augment and size > length:  # a small image is mirrored to fill the crop
            return np.pad(indices, (0, (size - length) * scale), mode="symmetric")
        return indices
