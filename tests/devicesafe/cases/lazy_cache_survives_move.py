"""Rotary angles are cached on the first call and refreshed only for longer inputs. A module that
has run once and is then moved keeps the table on the old device."""

import torch
from torch import nn

SOURCE = "https://github.com/huggingface/transformers/pull/26448"
FAILS_ON = "gpu"


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", 10.0 ** -torch.arange(4.0))
        self.angles = None

    def forward(self, x):
        steps = torch.arange(x.size(1), device=x.device, dtype=x.dtype)
        if self.angles is None or len(self.angles) < len(steps):  # fault
            self.angles = torch.outer(steps, self.rates)
        angles = self.angles[: len(steps)]
        a, b = x.chunk(2, dim=-1)
        return torch.cat(
            [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1
        )


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", 10.0 ** -torch.arange(4.0))

    def forward(self, x):
        steps = torch.arange(x.size(1), device=x.device, dtype=x.dtype)
        angles = torch.outer(steps, self.rates)
        a, b = x.chunk(2, dim=-1)
        return torch.cat(
            [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1
        )


def inputs() -> tuple:
    return (torch.randn(4, 5, 8),)
