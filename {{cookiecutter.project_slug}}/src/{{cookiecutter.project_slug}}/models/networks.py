"""A network for each example task. Delete any you do not use, and its name in `__init__.py`."""

import torch
from devicesafe.images import tiled
from torch import Tensor, nn

from .previous_difference import PreviousDifference
from .unet import UNet


class Denoiser(nn.Module):
    """Learns what to add to a noisy image."""

    def __init__(self, channels: int = 3, width: int = 16, depth: int = 2) -> None:
        super().__init__()
        self.unet = UNet(channels, channels, width, depth)

    @tiled()  # validation and predict run large images in tiles
    def forward(self, noisy: Tensor) -> Tensor:
        return noisy + self.unet(noisy - 0.5)


class FramePredictor(nn.Module):
    """Learns what to add to the last of four frames [B, 4, C, H, W], from how they change."""

    def __init__(self, channels: int = 3, width: int = 16, depth: int = 2) -> None:
        super().__init__()
        self.difference = PreviousDifference(channels, start=0.5)
        self.unet = UNet(4 * channels, channels, width, depth)

    @tiled()
    def forward(self, frames: Tensor) -> Tensor:
        changes, previous = [], None
        for frame in frames.unbind(1):
            change, previous = self.difference(frame, previous)
            changes.append(change)
        # The first change is the first frame itself. The others are faint, so amplify them.
        motion = [10 * change for change in changes[1:]]
        return frames[:, -1] + self.unet(torch.cat([changes[0], *motion], dim=1)) / 10


class Segmenter(nn.Module):
    """Gives the class logits, distance maps and existence logits of `SegmentationLoss`."""

    def __init__(
        self, classes: int = 1, channels: int = 3, width: int = 16, depth: int = 2
    ) -> None:
        super().__init__()
        self.unet = UNet(channels, width, width, depth)
        self.logits = nn.Conv2d(width, classes + 1, 1)
        self.distance = nn.Conv2d(width, classes, 1)
        self.existence = nn.Linear(width, classes)

    def forward(self, pictures: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, distance, mean_features = self._maps(pictures)
        return logits, distance, self.existence(mean_features)

    @tiled(average_last=True)  # the caller gets the features' mean over the whole image
    def _maps(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.unet(images - 0.5)
        distance = 8 * self.distance(features)  # the maps run from 0 to 16
        return self.logits(features), distance, features
