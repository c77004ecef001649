"""Three ways to hold a tensor that is not trained: as state, as a constant, and not at all."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PreviousDifference(nn.Module):
    """Subtracts the previous feature map: `change, previous = layer(features, previous)`.

    The caller carries the state. On `self`, DataParallel would drop it and DDP overwrite it.
    """

    start: Tensor

    def __init__(self, channels: int, height: int = 1, width: int = 1, start: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("start", torch.full((channels, height, width), float(start)))

    def forward(self, features: Tensor, previous: Tensor | None = None) -> tuple[Tensor, Tensor]:
        # Detached, or the next step's backward would run into this step's graph.
        return features - (self.start if previous is None else previous), features.detach()


class MaskedLinear(nn.Module):
    """A weight beside a fixed map, here one that lets output i see only inputs 0 to i."""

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
