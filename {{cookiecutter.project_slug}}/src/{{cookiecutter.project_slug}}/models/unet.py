import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError


class UNet(nn.Module):
    """Takes any picture size. It has no BatchNorm, whose result depends on the batch's split."""

    def __init__(
        self, in_channels: int, out_channels: int, width: int = 16, depth: int = 2
    ) -> None:
        super().__init__()
        if min(in_channels, out_channels, width, depth) < 1:
            raise InputError("channels, width and depth must be at least 1.")
        widths = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(_block, [in_channels, *widths], widths))
        self.narrow = nn.ModuleList(nn.Conv2d(2 * skip, skip, 1) for skip in widths[-2::-1])
        self.up = nn.ModuleList(_block(skip, skip) for skip in widths[-2::-1])
        self.out = nn.Conv2d(width, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        # Convolutions follow their input's layout, and are much faster in this one.
        x = x.contiguous(memory_format=torch.channels_last)
        skips: list[Tensor] = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2, ceil_mode=True) if skips else x)
            skips.append(x)
        for narrow, block, skip in zip(self.narrow, self.up, skips[-2::-1], strict=True):
            x = block(skip + F.interpolate(narrow(x), size=skip.shape[2:]))
        return self.out(x)


def _block(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(out_channels, out_channels, 3, padding=1),
        nn.ReLU(inplace=True),
    )
