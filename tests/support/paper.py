"""A user's parts for weights, folds and frozen bases."""

from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch import nn


class Numbered:
    """A sample's input starts with its index. Only each tenth has the label 1."""

    def __init__(self, count=40, shift=0.0):
        self.labels, self.shift = [int(index % 10 == 0) for index in range(count)], shift

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        x = torch.tensor([index / 100, torch.rand(()), 0, 1])
        return x, torch.tensor([self.labels[index] + self.shift])


def by_class(dataset):
    labels = torch.tensor(dataset.labels)
    return 1 / labels.bincount()[labels]


def given(dataset, weights):
    return weights


class Seen(Callback):
    """Lists each sample's index and noise in a file for training, and in one for validation."""

    def on_train_batch_start(self, trainer, module, batch, index):
        self.note(Path(trainer.default_root_dir, "trained"), batch)

    def on_validation_batch_start(self, trainer, module, batch, index):
        self.note(Path(trainer.default_root_dir, "validated"), batch)

    def note(self, path, batch):
        with path.open("a") as file:
            for index, noise, *_ in batch.micro_batches[0].input.tolist():
                print(round(100 * index), noise, file=file)


class Adapted(nn.Module):
    """A large frozen base, whose values follow a file, and a small adapter."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(int(Path("base").read_text()))
        self.base = nn.Sequential(nn.Linear(4, 500), nn.Tanh(), nn.Linear(500, 500))
        self.base.requires_grad_(False)
        self.adapter = nn.Linear(500, 1)

    def forward(self, x):
        return self.adapter(self.base(x) / 10)


class Nudge(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.model.base[0].bias.data.add_(0.01)


class Sample(Callback):
    """Runs a part of the network itself, as generating text does."""

    def on_validation_epoch_end(self, trainer, module):
        module.log("sample", module.model.base(torch.ones(1, 4)).sum().item())
