"""A user's own parts, outside the generated package."""

import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule
from torch import nn


class Points(torch.utils.data.Dataset):
    """Augments from all three global generators, if asked to."""

    def __init__(self, count: int, jitter: float = 0.0):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.jitter = jitter

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index] + self.jitter * (torch.randn(4) + np.random.randn() + random.random())
        return x, self.x[index].sin().sum(0, keepdim=True)


class PointsModule(LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(Points(41), 8, shuffle=True)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(Points(7), 8)


class NestedPoints(Points):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return {"left": x[:2], "right": x[2:]}, (y, -y)


class NestedNet(nn.Linear):
    def forward(self, parts):
        return super().forward(torch.cat([parts["left"], parts["right"]], 1))


class LearntLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(1))

    def forward(self, prediction, target):
        return (prediction + self.shift - target[0] + target[1]).square().mean()


class Net(nn.Sequential):
    def __init__(self, dropout: float = 0.0, width: int = 15):
        super().__init__(nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 1))


class Buggy(nn.Module):
    def __init__(self):
        raise ValueError("my own mistake")


def input_of(batch):
    return batch.micro_batches[0].input


class Fault(Callback):
    """Does `action` on one rank at one step. The file `marker` keeps it from doing so again."""

    def __init__(self, action, step, rank=0, during="training", marker="struck"):
        self.action, self.when, self.marker = action, (during, step, rank), Path(marker)

    def on_train_batch_start(self, trainer, module, batch, index):
        self.strike(("training", trainer.global_step + 1, trainer.global_rank), input_of(batch))

    def on_validation_batch_start(self, trainer, module, batch, index):
        self.strike(("validation", trainer.global_step, trainer.global_rank), input_of(batch))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradient = next(module.parameters()).grad
        self.strike(("gradient", trainer.global_step + 1, trainer.global_rank), gradient)

    def strike(self, now, tensor):
        if now != self.when or self.marker.exists():
            return
        self.marker.touch()
        if self.action == "nan":
            tensor.fill_(torch.nan)
        elif self.action == "hang":
            time.sleep(600)
        elif self.action == "raise":
            raise ZeroDivisionError("my own mistake")
        else:
            os.kill(os.getpid(), getattr(signal, self.action))


class Slow(Callback):
    """Leaves time to interfere, and shows that training has begun."""

    def __init__(self, seconds=0.05):
        self.seconds = seconds

    def on_train_batch_start(self, trainer, *_):
        Path("training").touch()
        time.sleep(self.seconds)


class LongValidation(Callback):
    """Sleeps after each validation batch."""

    def __init__(self, seconds):
        self.seconds = seconds

    def on_validation_batch_end(self, *_):
        time.sleep(self.seconds)


class ShowsDtype(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        print(y.device, y.dtype)
        return y


class CountWaits(Callback):
    """Notes where the host would wait for a GPU, from each step's start to the next one's."""

    def on_train_start(self, trainer, module):
        from devicesafe import virtual_gpus

        self.waits, self.step = {}, 0
        self.recording = virtual_gpus(torch.cuda.device_count(), record=True)
        self.found = self.recording.__enter__().synchronisations

    def on_train_batch_start(self, trainer, *_):
        self.waits.setdefault(self.step, []).extend(map(str, self.found))
        self.found.clear()
        self.step = trainer.global_step + 1

    def on_train_end(self, trainer, module):
        self.recording.__exit__(None, None, None)
        if trainer.is_global_zero:
            Path("waits.json").write_text(json.dumps(self.waits))


class Terminate(Callback):
    """Sends rank 0 SIGTERM during the given step."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step and trainer.is_global_zero:
            signal.raise_signal(signal.SIGTERM)


class OwnLoss(Net):
    """A model that takes the target and returns its loss."""

    def forward(self, x, y):
        return {"loss": (super().forward(x) - y).square().mean()}


class GrownNet(Net):
    """A `Net(width=4)` with a reshaped last layer and a further one."""

    def __init__(self):
        super().__init__(width=4)
        self[3] = nn.Linear(4, 2)
        self.append(nn.Linear(2, 1))


class PointFiles(torch.utils.data.Dataset):
    """A number in each file."""

    def __init__(self, folder: str):
        self.files = sorted(Path(folder).iterdir())

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        x = torch.full((4,), float(self.files[index].read_text()) / 9)
        return x, x[:1]

    @staticmethod
    def find_inputs(source):
        return [[file] for file in sorted(source.iterdir())]

    @staticmethod
    def read_input(files):
        return torch.full((4,), float(files[0].read_text()))

    @staticmethod
    def to_row(prediction, folder):
        return {"value": prediction[0, 0], "folder": folder}
