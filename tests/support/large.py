"""Networks that are too large to compute, with data for them."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.register_buffer("shift", torch.randn(width) / 10)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x) + self.shift).relu())


class Tower(nn.Sequential):
    """It has 8 * width**2 parameters in each block, and takes `mine.Points`."""

    def __init__(self, width, depth):
        blocks = [Block(width) for _ in range(depth)]
        super().__init__(nn.Linear(4, width), *blocks, nn.Linear(width, 1))
