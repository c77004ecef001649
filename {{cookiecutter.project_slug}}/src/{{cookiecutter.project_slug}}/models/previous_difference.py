import torch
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
