import torch
import torch.nn.functional as F
from devicesafe.images import tiled
from torch import Tensor, nn

from .unet import UNet


class Upscaler(nn.Module):
    """Learns what to add to a bicubic enlargement. With `scale` 1, the size stays."""

    def __init__(self, scale: int = 2, channels: int = 3, width: int = 16, depth: int = 1) -> None:
        super().__init__()
        self.scale = scale
        self.unet = UNet(2 * channels, channels * scale**2, width, depth)

    def forward(self, images: Tensor) -> Tensor:
        enlarged = F.interpolate(images, scale_factor=self.scale, mode="bicubic")
        return enlarged + F.pixel_shuffle(self._details(images), self.scale)

    @tiled()  # validation and predict run large images in tiles
    def _details(self, images: Tensor) -> Tensor:
        """For each pixel, the corrections of the scale x scale pixels that it becomes."""
        edges = images - F.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)
        # Edges and corrections are faint. At this scale, training takes far fewer steps.
        return self.unet(torch.cat([(images - 0.5) / 4, 16 * edges], dim=1)) / 16
