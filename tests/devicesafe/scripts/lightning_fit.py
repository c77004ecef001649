"""Trains with Lightning on CUDA and prints where the batches were: STRATEGY DEVICES PRECISION."""

import sys

import lightning
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Fit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)
        self.error = torchmetrics.MeanSquaredError()

    def training_step(self, batch):
        torch.manual_seed(self.global_step)
        prediction = self.net(batch[0])
        self.error.update(prediction.float().contiguous(), batch[1])
        self.seen = f"{batch[0].device} {prediction.dtype}"
        return nn.functional.mse_loss(prediction, batch[1])

    def on_train_end(self):
        assert self.error.compute().is_cuda
        sys.stdout.write(f"rank {self.global_rank} on {self.seen}\n")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=True)


if __name__ == "__main__":
    strategy, devices, precision = sys.argv[1:]
    data = TensorDataset(torch.rand(8, 3, 8, 8), torch.rand(8, 3, 8, 8))
    trainer = lightning.Trainer(
        accelerator="cuda",
        strategy=strategy,
        devices=int(devices),
        precision=precision,
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Fit(), DataLoader(data, batch_size=2, num_workers=1, pin_memory=True))
