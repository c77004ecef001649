"""A user's parts whose result would depend on the split, or on an interruption."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import mine
from demo.objective import Objective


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


SHARED_GENERATOR = np.random.RandomState()


class Jitter:
    def __init__(self):
        self.draw = random.Random().random

    def __call__(self, x):
        return x + self.draw()


class OwnGenerators(mine.Points):
    """Keeps one itself, one in a transform and one in its module, and makes one when first read."""

    def __init__(self, count):
        super().__init__(count)
        self.generator, self.transforms, self.late = torch.Generator(), [Jitter()], None

    def __getitem__(self, index):
        self.late = self.late or np.random.default_rng()
        x, y = super().__getitem__(index)
        x = x + torch.randn(4, generator=self.generator) + SHARED_GENERATOR.rand()
        return self.transforms[0](x) + self.late.random(), y


class FreshGenerator(mine.Points):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.default_rng().random(), y


class Mixup:
    def __call__(self, samples):
        share = torch.rand(())
        batch = torch.utils.data.default_collate(samples)
        return [share * part + (1 - share) * part.flip(0) for part in batch]


class VAE(Objective):
    """A summed loss that is random in eval mode too."""

    def forward(self, input, target, phase="main"):
        code = torch.distributions.Normal(self.model(input), 0.1).rsample()
        return (code - target).square().sum() / 10, None


class IgnoresARareLabel(nn.Module):
    def forward(self, logits, target):
        return F.cross_entropy(logits, target, ignore_index=2)


class TracksItsInput(mine.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.1 * self.training)
        return super().forward(x)


class RemembersInAList(mine.Net):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(None)
        return super().forward(x) * len(self.seen)


class Anneals(mine.Net):
    passes = 0

    def forward(self, x):
        self.passes += self.training
        return super().forward(x) * (1 + 0.01 * self.passes)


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
