"""An example of a matrix that is built from parameters.

Safe to delete: no task uses this file.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class AffineWarp(nn.Module):
    """Learns an image [C, H, W], and an angle, x and y for each of several views of it."""

    def __init__(self, picture: Tensor, views: int, learn_picture: bool = True) -> None:
        super().__init__()
        self.picture = nn.Parameter(picture.clone(), requires_grad=learn_picture)
        self.poses = nn.Parameter(torch.zeros(views, 3))

    def forward(self, views: Tensor) -> Tensor:
        """Takes the views' indices, so that a batch of them can be split over devices."""
        # Built at each call. In __init__, the matrix would keep old values and a graph on the CPU.
        angle, x, y = self.poses[views].unbind(1)
        cos, sin = angle.cos(), angle.sin()
        matrix = torch.stack([cos, -sin, x, sin, cos, y], dim=1).view(-1, 2, 3)
        images = self.picture.expand(len(views), -1, -1, -1)
        grid = F.affine_grid(matrix, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, align_corners=False)
