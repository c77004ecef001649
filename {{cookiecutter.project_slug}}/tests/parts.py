"""What the tests' configs name as `_target_`. They need none of the example's files."""

import signal

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn


class NoisyTiles(torch.utils.data.Dataset):
    """Pairs of (noisy, clean) images of four coloured squares."""

    def __init__(self, count):
        self.colours = torch.rand(count, 3, 2, 2)

    def __len__(self):
        return len(self.colours)

    def __getitem__(self, index):
        clean = F.interpolate(self.colours[index][None], size=16)[0]
        return clean + 0.2 * torch.randn(clean.shape), clean


class SmallDenoiser(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1))

    def forward(self, noisy):
        return noisy + super().forward(noisy - 0.5)


class Terminate(Callback):
    """Sends this process SIGTERM during the given step, as a job scheduler would."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            signal.raise_signal(signal.SIGTERM)
