"""A user's parts that are unusual, or wrong in a way that the engine must notice."""

import atexit
import functools
import os
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torchmetrics.classification import BinaryAUROC

import mine
from demo.objective import Objective


class AsksForItsDevice(mine.Net):
    def forward(self, x):
        return super().forward(x.to(next(self.parameters()).device))


class Exhausted(mine.Points):
    def __getitem__(self, index):
        return next(iter([]))


class ExhaustedCallback(Callback):
    def __init__(self, hook):
        setattr(self, hook, lambda *_: next(iter([])))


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


class GradientPenalty(Objective):
    def forward(self, input, target, phase="main"):
        with torch.enable_grad():
            prediction = self.model(input.requires_grad_())
            (slope,) = torch.autograd.grad(prediction.sum(), input, create_graph=True)
        return self.loss(prediction, target) + slope.square().mean(), prediction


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


class Logs(Callback):
    def on_train_batch_end(self, trainer, *_):
        self.log("twice", 2.0 * trainer.global_step)

    def on_validation_epoch_end(self, trainer, module):
        self.log("distance", abs(trainer.global_step - 12.0))


class FinishesOnOneRank(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 7 and trainer.global_rank == trainer.world_size - 1:
            trainer.should_stop = True


class Chatters(Callback):
    def on_train_batch_start(self, *_):
        print("é → " * 500, flush=True)


class UploadsAtExit(Callback):
    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            atexit.register(lambda: (time.sleep(12), Path("uploaded").touch()))


class FillsTheDisk(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 6:
            os.system(f"cat /dev/zero > {trainer.default_root_dir}/../filler 2>/dev/null")


class FunctionalDropout(mine.Net):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.5, self.training))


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


def pretrained():
    return mine.Net().eval()


class ForgottenHead(Objective):
    def __init__(self, model, loss):
        super().__init__(model, loss)
        self.head = nn.Linear(1, 1)


class FrozenTeacher(Objective):
    def __init__(self, model, loss):
        super().__init__(model, loss)
        self.teacher = mine.Net(dropout=0.5).eval().requires_grad_(False)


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


class Root(nn.MSELoss):
    def __init__(self, root=True):
        super().__init__()
        self.root = root


class AUROCOfTheSign(BinaryAUROC):
    def update(self, prediction, target):
        super().update(prediction.sigmoid(), (target > 0).long())


class NoiseBeforeZeros(FunctionalDropout):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self[3].weight)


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


class Pauses(mine.Net):
    def forward(self, x):
        breakpoint()
        return super().forward(x)


def pauses_and_fails():
    breakpoint()
    raise ZeroDivisionError("my own mistake")


class BrokenMetric(nn.Module):
    def forward(self, prediction, target):
        raise ZeroDivisionError("my own mistake")


class TiedNet(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 1))
        self[2].weight = self[0].weight


class DiffersWhenExported(mine.Net):
    def forward(self, x):
        return super().forward(x) + torch.compiler.is_exporting()


class BranchesOnItsBatch(mine.Net):
    def forward(self, x):
        return -super().forward(x) if x.shape[0] > 8 else super().forward(x)


class FixesItsBatch(mine.Net):
    def forward(self, x):
        return super().forward(x) / len(x)
