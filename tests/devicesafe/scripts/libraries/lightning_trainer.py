"""Lightning's Trainer: it fits, then tests the best checkpoint. It takes a folder."""

import os
import sys

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy


class Blobs(L.LightningDataModule):
    def __init__(self, folder):
        super().__init__()
        self.path = os.path.join(folder, "blobs.pt")

    def prepare_data(self):
        if not os.path.exists(self.path):
            source = torch.Generator().manual_seed(0)
            labels = torch.randint(3, (98,), generator=source)
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            torch.save(
                (torch.randn(98, 8, generator=source) + 2 * F.one_hot(labels, 8), labels), self.path
            )

    def setup(self, stage):
        x, y = torch.load(self.path)
        sizes = [64, 21, 13]
        self.splits = [
            TensorDataset(a, b, torch.arange(len(a)))
            for a, b in zip(x.split(sizes), y.split(sizes), strict=False)
        ]

    def train_dataloader(self):
        return DataLoader(self.splits[0], batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.splits[1], batch_size=4)

    def test_dataloader(self):
        return DataLoader(self.splits[2], batch_size=4)


class Classifier(L.LightningModule):
    def __init__(self, width=16, lr=0.02):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 3)
        )
        self.train_accuracy, self.val_accuracy, self.test_accuracy = (
            MulticlassAccuracy(3, average="micro") for _ in range(3)
        )
        self.val_loss = MeanMetric()

    def training_step(self, batch, batch_idx):
        x, y, _ = batch
        logits = self.net(x)
        loss = F.cross_entropy(logits, y)
        self.train_accuracy.update(logits, y)
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        return loss

    def predict_own(self, batch):
        """Leaves out the sample that the distributed sampler repeats."""
        x, y, index = batch
        own = index % self.trainer.world_size == self.global_rank
        return self.net(x)[own], y[own]

    def validation_step(self, batch, batch_idx):
        logits, y = self.predict_own(batch)
        self.val_loss.update(F.cross_entropy(logits, y, reduction="none"))
        self.val_accuracy.update(logits, y)
        self.log_dict({"val_loss": self.val_loss, "val_accuracy": self.val_accuracy})

    def test_step(self, batch, batch_idx):
        self.test_accuracy.update(*self.predict_own(batch))
        self.log("test_accuracy", self.test_accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"},
        }


def main(out):
    L.seed_everything(0, workers=True)
    checkpoints = ModelCheckpoint(
        os.path.join(out, "checkpoints"), monitor="val_loss", save_top_k=1, save_last=True
    )
    trainer = L.Trainer(
        accelerator="gpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        gradient_clip_val=1.0,
        log_every_n_steps=2,
        default_root_dir=out,
        logger=CSVLogger(out, name="logs"),
        callbacks=[checkpoints, EarlyStopping("val_loss", patience=2), LearningRateMonitor()],
        enable_progress_bar=False,
    )
    model, data = Classifier(), Blobs(os.path.join(out, "data"))
    trainer.fit(model, datamodule=data)
    trainer.test(model, datamodule=data, ckpt_path="best")


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
