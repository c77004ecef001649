"""A user's parts whose result depends on the split, or on an interruption. `train` warns."""

import random

import torch
import torch.nn.functional as F
from torch import nn

import mine


class FunctionalDropout(mine.Net):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.5, self.training))


class NoiseBeforeZeros(FunctionalDropout):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self[3].weight)


class CentresTheBatch(mine.Net):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class OwnGenerator(mine.Points):
    def __init__(self, count):
        super().__init__(count)
        self.generator = torch.Generator()

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn(4, generator=self.generator), y


class Anneals(mine.Net):
    passes = 0

    def forward(self, x):
        self.passes += 1
        return super().forward(x) * (1 + 1e-9 * self.passes)


class OwnNoise(mine.Net):
    def __init__(self):
        super().__init__()
        self.generator = random.Random(0)

    def forward(self, x):
        return super().forward(x + self.generator.random())


class ClipsItsWeights(mine.Net):
    def forward(self, x):
        self[0].weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def root_mean_square():
    return lambda prediction, target: F.mse_loss(prediction, target).sqrt()
