"""The image gradient loss of Mathieu, Couprie and LeCun (2016), in its plainest form.

Safe to delete: it is an example of buffers. `FusedGradientLoss` gives the same values faster.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .shapes import require_same_shape


class GradientLoss(nn.Module):
    """Compares the strength of edges. Signs are lost, so use it beside an intensity term."""

    filter_x: Tensor
    filter_y: Tensor

    def __init__(self, channels: int = 3) -> None:
        super().__init__()
        step = torch.stack([-torch.eye(channels), torch.eye(channels)], dim=-1)
        # Buffers follow the module to every device and replica. Plain attributes stay behind.
        self.register_buffer("filter_x", step[:, :, None, :].clone(), persistent=False)
        self.register_buffer("filter_y", step[:, :, :, None].clone(), persistent=False)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        require_same_shape(prediction, target)
        dx, dy = self.edges(prediction)
        true_dx, true_dy = self.edges(target)
        return ((dx - true_dx).abs() + (dy - true_dy).abs()).mean()

    def edges(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        dx = F.conv2d(F.pad(pictures, (0, 1, 0, 0)), self.filter_x.to(pictures.dtype))
        dy = F.conv2d(F.pad(pictures, (0, 0, 0, 1)), self.filter_y.to(pictures.dtype))
        return dx.abs(), dy.abs()
