"""An alignment penalty passes a length tensor to torch.arange and expects the result on that
tensor's device. The result is always on the CPU."""

import torch
from torch import nn

SOURCE = "https://github.com/mozilla/TTS/pull/549"
FAILS_ON = "gpu"


class Broken(nn.Module):
    def forward(self, attention, frames):
        penalties = []
        for weights, count in zip(attention, frames, strict=True):
            progress = torch.arange(count) / count  # fault
            penalties.append((weights[:count, 0] * progress).mean())
        return torch.stack(penalties).mean()


class Fixed(nn.Module):
    def forward(self, attention, frames):
        penalties = []
        for weights, count in zip(attention, frames, strict=True):
            progress = torch.arange(count, device=count.device) / count
            penalties.append((weights[:count, 0] * progress).mean())
        return torch.stack(penalties).mean()


def inputs() -> tuple:
    return torch.rand(4, 6, 3), torch.tensor([6, 4, 5, 3])
