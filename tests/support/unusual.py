"""A user's parts that are correct but unusual. The engine must train them as any other."""

import functools
import multiprocessing

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import BinaryAUROC

import mine
from demo.objective import Objective


class Words(mine.Points):
    def __getitem__(self, index):
        return "x" * (index % 5), super().__getitem__(index)[1]


class CountsLetters(nn.Linear):
    def forward(self, words):
        lengths = torch.tensor([[len(word)] for word in words], device=self.weight.device)
        return super().forward(lengths.float())


class OddTerms(nn.Module):
    """Terms that are floats, that only some batches have, and whose names are awkward."""

    def forward(self, prediction, target):
        terms = {"positive": target[target > 0].mean()} if (target > 0).any() else {}
        terms |= {"samples": 2.0, "mae": 3.0, "two\nlines": 4.0}
        return terms | {"loss": F.mse_loss(prediction, target)}


def float_metric():
    return lambda prediction, target: (prediction - target).abs().mean().item()


def hit_rate():
    return lambda prediction, target: ((prediction - target).abs() < 0.5).float().mean()


def bits():
    return lambda prediction, target: min(prediction.itemsize, target.itemsize) * 8


def mean_target():
    return lambda prediction, target: target.mean()


class LogsItsHitRate(nn.Module):
    def forward(self, prediction, target):
        return {"loss": F.mse_loss(prediction, target), "hits": hit_rate()(prediction, target)}


class Diffusion(Objective):
    """Draws noise in validation too, on the input's device and on the CPU."""

    def forward(self, input, target, phase="main"):
        noise, level = torch.randn_like(input), torch.rand(len(input), 1).to(input.device)
        return self.loss(self.model(input + level * noise), noise[:, :1]), None


class WithPositions(mine.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("position_ids", torch.arange(512))


class GradientPenalty(Objective):
    def forward(self, input, target, phase="main"):
        with torch.enable_grad():
            prediction = self.model(input.requires_grad_())
            (slope,) = torch.autograd.grad(prediction.sum(), input, create_graph=True)
        return self.loss(prediction, target) + slope.square().mean(), prediction


class FrozenTeacher(Objective):
    def __init__(self, model, loss):
        super().__init__(model, loss)
        self.teacher = mine.Net(dropout=0.5).eval().requires_grad_(False)


class Root(nn.MSELoss):
    def __init__(self, root=True):
        super().__init__()
        self.root = root


class AUROCOfTheSign(BinaryAUROC):
    def update(self, prediction, target):
        super().update(prediction.sigmoid(), (target > 0).long())


@functools.cache
def cached_net():
    return mine.Net()


class MergesInEval(nn.Linear):
    """As LoRA does, it adds an adapter to its weight for evaluation, and takes it out again."""

    def __init__(self):
        super().__init__(4, 1)
        self.adapter, self.merged = nn.Parameter(torch.zeros(1, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


class SparseTable(nn.Embedding):
    def __init__(self):
        super().__init__(2, 1, sparse=True)

    def forward(self, x):
        return super().forward((x[:, 0] > 0).long())


class ConstantWithoutPositives(nn.Module):
    def forward(self, prediction, target):
        if not self.count(target):
            return prediction.new_zeros(())
        return (prediction - target)[target > 0].square().mean()

    def count(self, target):
        return (target > 0).sum()


class GrowingCache(mine.Net):
    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("cache", torch.zeros(0), persistent=False)
        self.register_buffer("expanded", torch.ones(1).expand(4))

    def forward(self, x):
        if self.length < 4:
            self.length, self.cache = 4, torch.ones(4, device=x.device)
        return super().forward(x * self.cache * self.expanded)


class NoisySGD(torch.optim.SGD):
    def step(self, closure):
        super().step(closure)
        for weight in self.param_groups[0]["params"]:
            weight.data += 0.01 * torch.randn_like(weight)


class Pauses(mine.Net):
    def forward(self, x):
        breakpoint()
        return super().forward(x)


class TiedNet(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 1))
        self[2].weight = self[0].weight


class HoldsALambda(mine.Points):
    """Only a forked data worker can receive it."""

    def __init__(self, count):
        super().__init__(count)
        self.transform = lambda x: x


def start_method_of_rank(layout):
    return multiprocessing.get_start_method()
