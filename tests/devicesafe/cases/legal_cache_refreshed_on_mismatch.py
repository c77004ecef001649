"""A cached table is rebound in forward, but it is checked against the input first and losing it
only costs a recomputation."""

import torch
from torch import nn

SOURCE = None
FAILS_ON = None


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)
        self.table = None

    def forward(self, x):
        table = self.table
        if table is None or (len(table), table.device, table.dtype) != (
            x.size(1),
            x.device,
            x.dtype,
        ):
            table = self.table = torch.arange(x.size(1)).to(x).sin().unsqueeze(1)
        return self.project(x + table)


def inputs() -> tuple:
    return (torch.randn(4, 5, 4),)
