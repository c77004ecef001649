"""Networks as a library hands them over: in eval mode, inside a loss, or as a LightningModule."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn

from demo.objective import Objective


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1))


def in_eval_mode():
    return Net().eval()


def with_a_backbone_in_eval_mode():
    return nn.Sequential(Net().eval(), nn.Identity())


def with_a_frozen_layer(wholly_in_eval_mode: bool):
    net = Net().train(not wholly_in_eval_mode)
    net[1].eval().requires_grad_(not wholly_in_eval_mode)
    return net


class Perceptual(nn.Module):
    def __init__(self, frozen=False):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(1, 3), nn.BatchNorm1d(3), nn.Tanh())
        self.features.requires_grad_(not frozen)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, prediction, target):
        return self.scale * F.l1_loss(self.features(prediction), self.features(target))


class ListsTheFeatures(Objective):
    def phases(self):
        return {"main": [self.model, self.loss.features, self.loss.scale]}


class WithoutAStep(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x):
        return self.layer(x)


class WithAStep(WithoutAStep):
    def training_step(self, batch, batch_idx):
        return F.l1_loss(self(batch[0]), batch[1])
