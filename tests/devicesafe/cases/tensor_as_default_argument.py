"""A box loss takes its per-coordinate weights from a default argument. The tensor is made once, on
the CPU, when the function is defined and belongs to no module."""

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/58140"
FAILS_ON = "gpu"


def weighted_l1(error, weights=torch.tensor([1.0, 1.0, 0.5, 0.5])):  # fault  # noqa: B008
    return (error.abs() * weights).mean()


class Broken(nn.Module):
    def forward(self, boxes, targets):
        return weighted_l1(boxes - targets)  # fault


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.tensor([1.0, 1.0, 0.5, 0.5]))

    def forward(self, boxes, targets):
        return weighted_l1(boxes - targets, self.weights)


def inputs() -> tuple:
    return torch.rand(4, 3, 4), torch.rand(4, 3, 4)
