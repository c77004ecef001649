"""Crops and flips. They draw from torch's global generator, which is seeded for each sample."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import InputError


@dataclass
class Crop:
    """To train, a random square of `size`. Otherwise the middle, up to `size` or whole."""

    size: int | None
    augment: bool

    def __post_init__(self) -> None:
        if self.size is not None and self.size < 1:
            raise InputError(f"crop must be at least 1, not {self.size}.")

    def __call__(self, *pictures: Tensor) -> list[Tensor]:
        """Cuts all alike. Pixels are only ever copied, so masks keep their classes."""
        height, width = pictures[0].shape[-2:]
        rows, columns = self._span(height), self._span(width)
        if self.augment and torch.rand(()) < 0.5:
            columns = columns.flip(0)
        # The window comes first, since index_select would copy all of a large picture.
        top, left = int(rows.min()), int(columns.min())
        windows = [z[..., top : top + len(rows), left : left + len(columns)] for z in pictures]
        return [z.index_select(-2, rows - top).index_select(-1, columns - left) for z in windows]

    def _span(self, length: int) -> Tensor:
        size = self.size or length
        spare = max(length - size, 0)
        if not self.augment:
            return torch.arange(min(size, length)) + spare // 2
        span = (torch.arange(size) + torch.randint(spare + 1, ())) % (2 * length)
        return torch.minimum(span, 2 * length - 1 - span)  # a small picture is mirrored to fill it
