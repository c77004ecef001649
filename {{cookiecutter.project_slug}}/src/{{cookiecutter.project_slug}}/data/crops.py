"""Crops and flips. They draw from torch's global generator, which is seeded for each sample."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError


@dataclass
class Crop:
    """With `augment`, a random square of `size`, flipped half of the time.

    Without, the middle of the image, up to `size` on each side. None keeps the whole image.
    Pixels are copied and never interpolated, so masks keep their classes.
    """

    size: int | None
    augment: bool

    def __post_init__(self) -> None:
        if self.size is not None and self.size < 1:
            raise InputError(f"crop must be at least 1, not {self.size}.")

    def __call__(self, *pictures: Tensor) -> list[Tensor]:
        """Cuts the same window from tensors [..., H, W]."""
        rows, columns = self._choose_window(*pictures[0].shape[-2:])
        return [picture[..., rows[:, None], columns] for picture in pictures]

    def cut_arrays(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Cuts the same window from arrays [H, W, ...], and reads no other pixel of them."""
        rows, columns = self._choose_window(*arrays[0].shape[:2])
        top, left = rows.min(), columns.min()
        windows = [array[top : top + len(rows), left : left + len(columns)] for array in arrays]
        return [window.take(rows - top, axis=0).take(columns - left, axis=1) for window in windows]

    def _choose_window(self, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = self._choose_indices(height), self._choose_indices(width)
        if self.augment and torch.rand(()).item() < 0.5:
            columns = columns[::-1].copy()
        return rows, columns

    def _choose_indices(self, length: int) -> np.ndarray:
        """The rows or the columns to keep, out of `length`."""
        size = self.size or length
        spare = max(length - size, 0)
        if not self.augment:
            return np.arange(min(size, length)) + spare // 2
        start = int(torch.randint(spare + 1, ()))
        if size > length:  # a small image is mirrored to fill the crop
            return np.pad(np.arange(length), (0, size - length), mode="symmetric")
        return np.arange(start, start + size)
