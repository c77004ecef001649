"""A forward hook saves an inner activation on self. The hook is bound to the original module, so a
replica reads an empty or out-of-date value from its own copy."""

import torch
from torch import nn

SOURCE = "https://github.com/meta-pytorch/captum/issues/469"
FAILS_ON = "data_parallel"


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.top = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1)
        self.tapped = None
        self.stem.register_forward_hook(lambda *call: setattr(self, "tapped", call[2]))  # fault

    def forward(self, image):
        scores = self.top(self.stem(image).relu())
        return scores, self.tapped.mean((2, 3))  # fault


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.top = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1)

    def forward(self, image):
        tapped = self.stem(image)
        return self.top(tapped.relu()), tapped.mean((2, 3))


def inputs() -> tuple:
    return (torch.randn(4, 3, 6, 6),)
