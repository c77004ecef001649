"""A NumPy-backed running sum moves its output back to the input's device but forgets to do the same
for its gradient, which autograd then rejects."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/google-research/fast-soft-sort/issues/17"
FAILS_ON = "gpu"


class HostCumsum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().cpu().numpy().cumsum(1)).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.flip(1).cpu().numpy().cumsum(1)).flip(1)  # fault


class PortableCumsum(HostCumsum):
    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.flip(1).cpu().numpy().cumsum(1)).flip(1).to(grad.device)


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.gaps = nn.Linear(5, 4)

    def forward(self, x):
        return HostCumsum.apply(F.softplus(self.gaps(x)))


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gaps = nn.Linear(5, 4)

    def forward(self, x):
        return PortableCumsum.apply(F.softplus(self.gaps(x)))


def inputs() -> tuple:
    return (torch.randn(4, 5),)
