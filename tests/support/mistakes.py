"""A user's parts with a mistake that `train`, `check` or `export` must report."""

import time

import torch
import torch.nn.functional as F
from torch import nn

import mine
from demo.objective import Objective


class AsksForItsDevice(mine.Net):
    def forward(self, x):
        return super().forward(x.to(next(self.parameters()).device))


class Exhausted(mine.Points):
    def __getitem__(self, index):
        return next(iter([]))


class Overflowing(mine.Net):
    """Its loss stays finite while a running statistic overflows. Its mask is infinite by design."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.register_buffer("mask", torch.tensor([-torch.inf]))
        self.register_buffer("variance", torch.ones(1))

    def forward(self, x):
        if self.training:
            self.variance.mul_(self.factor)
        return super().forward(x)


class ForgottenHead(Objective):
    def __init__(self, model, loss):
        super().__init__(model, loss)
        self.head = nn.Linear(1, 1)

    def forward(self, input, target, phase="main"):
        return self.loss(self.head(self.model(input)), target), None


class StrayInTheCritic(nn.Linear):
    def forward(self, y):
        return super().forward(y) + torch.ones(1)


class FailsUnderAutocast(mine.Net):
    def forward(self, x):
        y = super().forward(x)
        return torch.zeros_like(x[:, :1]).index_add(0, torch.arange(len(x), device=x.device), y)


class Resamples(mine.Net):
    def forward(self, x):
        pixels, grid = super().forward(x)[:, :, None, None], x.new_zeros(len(x), 1, 1, 2)
        sampled = F.grid_sample(pixels, grid, align_corners=True)
        return sampled.flatten(1)


class FrozenRecurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapter = nn.Linear(4, 4)
        self.recurrence = nn.GRU(4, 1).requires_grad_(False).eval()

    def forward(self, x):
        return self.recurrence(self.adapter(x)[None])[0][0]


class Hangs(mine.Net):
    def forward(self, x):
        time.sleep(600)


class WithPrototypes(Objective):
    def forward(self, input, target, phase="main"):
        return self.loss(self.model(input), self.model.weight.T), None


class WithoutPhase(Objective):
    def forward(self, input, target):
        return super().forward(input, target)


class ReducesOnOneRank(nn.Linear):
    def forward(self, x):
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 0:
            torch.distributed.all_reduce(x.new_ones(7))
        return super().forward(x)


class AddsCpuOnes(nn.Linear):
    def forward(self, x):
        ones = torch.ones(self.out_features)
        return super().forward(x) + ones


def pauses_and_fails():
    breakpoint()
    raise ZeroDivisionError("my own mistake")


class BrokenMetric(nn.Module):
    def forward(self, prediction, target):
        raise ZeroDivisionError("my own mistake")


class DiffersWhenExported(mine.Net):
    def forward(self, x):
        return super().forward(x) + torch.compiler.is_exporting()


class BranchesOnItsBatch(mine.Net):
    def forward(self, x):
        return -super().forward(x) if x.shape[0] > 8 else super().forward(x)


class FixesItsBatch(mine.Net):
    def forward(self, x):
        return super().forward(x) / len(x)
