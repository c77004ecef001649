"""The parts of the runs in tests/releases/2/. Changing them invalidates those runs."""

import torch
import torch.nn.functional as F
from torch import nn

from demo.objective import Objective


class NormalisedNet(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 1)
        )


def pretrained():
    return NormalisedNet().eval()


class Adversarial(Objective):
    def __init__(self, model, loss):
        super().__init__(model, loss)
        self.critic = nn.Sequential(nn.Linear(1, 5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, input, target, phase="main"):
        prediction = self.model(input)
        fake = self.critic(prediction)
        if phase == "critic":
            return (F.softplus(fake) + F.softplus(-self.critic(target))).mean(), None
        return self.loss(prediction, target) + 0.1 * F.softplus(-fake).mean(), prediction

    def phases(self):
        return {"critic": [self.critic], "main": [self.model]}


class SummedFeatureLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(1, 3)

    def forward(self, prediction, target):
        return torch.square(self.features(prediction) - self.features(target)).sum()
