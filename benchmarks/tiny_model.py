"""A model so small that its step is all overhead. As a script, it runs a bare Lightning Trainer."""

import sys
import time
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

WARM_UP = 100


def points() -> TensorDataset:
    return TensorDataset(torch.randn(8000, 4), torch.randn(8000, 1))


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))


class Timing(Callback):
    """Prints the milliseconds per step, with loading and logging."""

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == WARM_UP:
            self.start = time.perf_counter()
        if trainer.global_step == trainer.max_steps - 2 and trainer.is_global_zero:
            steps = trainer.global_step - WARM_UP
            print("ms/step", 1000 * (time.perf_counter() - self.start) / steps)


class Bare(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = network()

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.mse_loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    Trainer(
        max_steps=int(sys.argv[1]),
        devices=1,
        callbacks=[Timing()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Bare(), DataLoader(points(), batch_size=8, shuffle=True))
