"""The dataset and network of the runs in tests/releases/. Changing them invalidates those runs."""

import random

import numpy as np
import torch
from torch import nn


class Waves(torch.utils.data.Dataset):
    """Draws its noise from all three global generators."""

    def __init__(self, count):
        self.inputs = torch.arange(4.0 * count).reshape(count, 4).sin()

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = torch.randn(4) + np.random.randn() + random.random()
        return self.inputs[index] + 0.1 * noise, self.inputs[index].prod(0, keepdim=True)


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 1))
