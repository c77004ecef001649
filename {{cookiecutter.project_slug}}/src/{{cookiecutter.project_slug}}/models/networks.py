"""A network for each of the three example tasks."""

import torch
from torch import Tensor, nn

from .layers import PreviousDifference
from .unet import UNet


class Denoiser(nn.Module):
    """Learns what to add to a noisy picture."""

    def __init__(self, channels: int = 3, width: int = 16, depth: int = 2) -> None:
        super().__init__()
        self.unet = UNet(channels, channels, width, depth)

    def forward(self, noisy: Tensor) -> Tensor:
        return noisy + self.unet(noisy - 0.5)


class FramePredictor(nn.Module):
    """Learns what to add to the last of four frames [B, 4, C, H, W], from how they change."""

    def __init__(self, channels: int = 3, width: int = 16, depth: int = 2) -> None:
        super().__init__()
        self.difference = PreviousDifference(channels, start=0.5)
        self.unet = UNet(4 * channels, channels, width, depth)

    def forward(self, frames: Tensor) -> Tensor:
        changes, previous = [], None
        for frame in frames.unbind(1):
            change, previous = self.difference(frame, previous)
            changes.append(change)
        # The first is the picture itself. The others are faint beside it, so they are amplified.
        motion = torch.cat([changes[0], *(10 * change for change in changes[1:])], dim=1)
        return frames[:, -1] + self.unet(motion) / 10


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
        features = self.unet(pictures - 0.5)
        distance = 8 * self.distance(features)  # the maps run from 0 to 16
        return self.logits(features), distance, self.existence(features.mean((2, 3)))
