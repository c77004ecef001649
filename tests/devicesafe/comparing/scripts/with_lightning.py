"""A correct Lightning script with dropout, BatchNorm, accumulation and `devices=2`."""

import sys

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

OUT, ON = sys.argv[1], set(sys.argv[2:])


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3))
        self.head = nn.Linear(8, 3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, average="macro")

    def on_train_start(self):
        if "own_seed" in ON:
            torch.manual_seed(1 + self.global_rank)

    def training_step(self, batch):
        loss = F.cross_entropy(self.head(self.net(batch[0])), batch[1])  # same_seed
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        logits = self.head(self.net(batch[0]))
        self.accuracy.update(logits, batch[1])
        self.log("accuracy", self.accuracy)
        loss = F.cross_entropy(logits, batch[1])
        self.log("val_loss", loss, sync_dist="local" not in ON)  # local

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        data = points(48)
        sampler = torch.utils.data.DistributedSampler(data) if "own_samplers" in ON else None
        return DataLoader(data, 4, shuffle=sampler is None, sampler=sampler)

    def val_dataloader(self):
        dataset = points(15 if "odd" in ON else 16)
        own = range(self.global_rank, len(dataset), self.trainer.world_size)
        return DataLoader(dataset, 4, sampler=own if "own_samplers" in ON else None)  # odd


def points(count):
    features = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
    return TensorDataset(features, features[:, :3].argmax(1))


lightning.seed_everything(1)
best = lightning.pytorch.callbacks.ModelCheckpoint(OUT, monitor="val_loss", save_last=True)
trainer = lightning.Trainer(
    devices=2,
    strategy="fsdp" if "fsdp" in ON else "auto",
    max_epochs=3,
    precision="32-true" if "fsdp" in ON else "16-mixed",
    accumulate_grad_batches=2,
    use_distributed_sampler="own_samplers" not in ON,
    callbacks=[best],
    default_root_dir=OUT,
)
trainer.fit(Classifier(), ckpt_path="last")
print(f"best val_loss {best.best_model_score:.5f}")
