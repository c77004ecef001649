"""Examples of tensors that are not trained: a buffer, and one that is made in `forward`.

Safe to delete: no task uses this file.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MaskedLinear(nn.Module):
    """A linear layer with a fixed mask, which lets output i see only inputs 0 to i."""

    mask: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(features, features) / features**0.5)
        self.register_buffer("mask", torch.ones(features, features).tril())

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight * self.mask)


class AppendCoordinates(nn.Module):
    """Adds each pixel's y and x, from -1 to 1, as two more channels."""

    def forward(self, x: Tensor) -> Tensor:
        # Their size depends on the input, so they are made here, with its device and dtype.
        axes = [torch.linspace(-1, 1, n, device=x.device, dtype=x.dtype) for n in x.shape[2:]]
        grid = torch.stack(torch.meshgrid(axes, indexing="ij"))
        return torch.cat([x, grid.expand(len(x), -1, -1, -1)], dim=1)
