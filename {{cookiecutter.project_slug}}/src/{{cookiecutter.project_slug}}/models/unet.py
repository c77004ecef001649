import torch
import torch.nn.functional as F
from devicesafe.engine import InputError
from torch import Tensor, nn


class UNet(nn.Module):
    """Takes any image size."""

    def __init__(
        self, in_channels: int, out_channels: int, width: int = 16, depth: int = 2
    ) -> None:
        super().__init__()
        if min(in_channels, out_channels, width, depth) < 1:
            raise InputError("channels, width and depth must be at least 1.")
        widths = [width * 2**level for level in range(depth)]
        self.down = nn.ModuleList([_block(in_channels, width)])
        for channels in widths:
            self.down.append(_block(channels, 2 * channels))
        self.narrow = nn.ModuleList(nn.Conv2d(2 * c, c, 1) for c in reversed(widths))
        self.up = nn.ModuleList(_block(c, c) for c in reversed(widths))
        self.out = nn.Conv2d(width, out_channels, 1)
        # The overlap for @tiled: a multiple of the stride, above the receptive radius.
        self.tile_margin = 8 * 2**depth

    def forward(self, x: Tensor) -> Tensor:
        # Convolutions follow their input's memory layout, and are much faster in this one.
        x = x.contiguous(memory_format=torch.channels_last)
        skips: list[Tensor] = []
        for level, block in enumerate(self.down):
            if level > 0:
                skips.append(x)
                x = F.max_pool2d(x, 2, ceil_mode=True)
            x = block(x)
        for narrow, block in zip(self.narrow, self.up, strict=True):
            skip = skips.pop()
            x = block(skip + _upsample(narrow(x), *skip.shape[2:]))
        return self.out(x)


def _upsample(x: Tensor, height: int, width: int) -> Tensor:
    """Doubles the size, then drops the last row or column if `height` or `width` is odd."""
    # Interpolating straight to `size=` would misplace pixels in large images.
    return F.pad(F.interpolate(x, scale_factor=2), (0, -(width % 2), 0, -(height % 2)))


def _block(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(out_channels, out_channels, 3, padding=1),
        nn.ReLU(inplace=True),
    )
