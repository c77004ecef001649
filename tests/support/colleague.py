"""LightningModules and data modules as a colleague would hand them over, with no word of ours."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.demos import boring_classes
from torch import nn
from torch.utils import data


def points(count, seed):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return data.TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0.5))


class Points(LightningDataModule):
    """43 samples in batches of 8 end each epoch on three, which two ranks share unevenly."""

    def __init__(self, batch_size=8, order="sequential", drop_last=False):
        super().__init__()
        self.batch_size, self.order, self.drop_last = batch_size, order, drop_last

    def prepare_data(self):
        with Path("prepared").open("a") as file:
            file.write("once\n")

    def setup(self, stage):
        self.sets = {"train": points(43, 0), "val": points(21, 1), "test": points(10, 2)}

    def train_dataloader(self):
        if self.order == "buckets":
            buckets = [list(range(start, start + 3 + start % 4)) for start in range(0, 36, 6)]
            return data.DataLoader(self.sets["train"], batch_sampler=buckets)
        sampler = {
            "sequential": None,
            "shuffled": data.RandomSampler(range(43)),
            "weighted": data.WeightedRandomSampler([1.0] * 5 + [0.0] * 38, 24),
            "subset": data.SubsetRandomSampler(range(10, 30)),
        }[self.order]
        options = {"sampler": sampler, "drop_last": self.drop_last}
        return data.DataLoader(self.sets["train"], self.batch_size, **options)

    def val_dataloader(self):
        return data.DataLoader(self.sets["val"], 4)

    def test_dataloader(self):
        return data.DataLoader(self.sets["test"], 4)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (2 if self.trainer.training else 1.5), batch[1]


class Damaged(Points):
    """Its validation set fails once, halfway through the second validation."""

    def val_dataloader(self):
        def collate(samples):
            if self.trainer.global_step == 12 and len(samples) == 1 and not Path("hit").exists():
                Path("hit").touch()
                raise OSError("damaged")
            return data.default_collate(samples)

        return data.DataLoader(self.sets["val"], 4, collate_fn=collate)


class Rows(data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


class Streamed(Points):
    def setup(self, stage):
        super().setup(stage)
        self.sets = {name: Rows(dataset) for name, dataset in self.sets.items()}


class Classifier(LightningModule):
    """Logs in every way that torchmetrics allows, with scores that are no means over samples."""

    def __init__(self, lr=0.1, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        layers = nn.Linear(4, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Dropout(dropout)
        self.net = nn.Sequential(*layers, nn.Linear(12, 3))
        self.train_f1, self.val_f1 = (
            torchmetrics.F1Score("multiclass", num_classes=3, average="macro") for _ in "ab"
        )
        self.train_auc = torchmetrics.AUROC("multiclass", num_classes=3)
        self.mean_loss = torchmetrics.MeanMetric()
        options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
        metrics = [torchmetrics.Precision(**options), torchmetrics.Recall(**options)]
        self.collection = torchmetrics.MetricCollection(metrics, prefix="val_")

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(logits := self(x), y)
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        self.log("batch_f1", self.train_f1(logits, y))
        self.log("train_f1", self.train_f1, on_step=True, on_epoch=True)
        self.log("right", (logits.argmax(1) == y).sum().float(), reduce_fx="sum", on_epoch=True)
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        self.train_auc.update(logits, y)
        self.mean_loss(loss)
        self.log("mean_loss", self.mean_loss, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log("train_auc", self.train_auc.compute())
        self.train_auc.reset()

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", F.cross_entropy(logits := self(x), y), sync_dist=True)
        self.log("val_worst", logits.max(), reduce_fx="max")
        self.log("val/number", float(batch_idx))
        self.val_f1.update(logits, y)
        self.log("val_f1", self.val_f1)
        self.collection.update(logits, y)
        self.log_dict(self.collection)

    def test_step(self, batch):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.9)


class Meter:
    def __init__(self):
        self.sum = self.count = 0

    def update(self, value, count):
        self.sum, self.count = self.sum + value * count, self.count + count


class Scheduled(LightningModule):
    """Keeps its own books, and lets its hooks and schedulers change the training."""

    def __init__(self, width, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, width), nn.Dropout(dropout), nn.Linear(width, 3))
        self.temperature, self.best, self.seen, self.scores = 1.0, float("inf"), 0, []

    def on_train_epoch_start(self):
        self.outputs, self.meter = [], Meter()

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net(x) / self.temperature
        loss = F.cross_entropy(logits, y) * (1 + 0.1 * self.current_epoch + 0.01 * batch_idx)
        self.outputs.append({"loss": loss.detach(), "labels": y})
        self.meter.update(loss.item(), len(y))
        return {"loss": loss, "logits": logits}

    def on_before_optimizer_step(self, optimizer):
        self.net[2].bias.grad.mul_(0.5)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen += len(batch[0])
        self.log("spread", (outputs["logits"][:, 0] * batch[0][:, 0]).std())

    def on_train_epoch_end(self):
        self.log("epoch_loss", torch.stack([each["loss"] for each in self.outputs]).mean())
        self.log(
            "labels", torch.cat([each["labels"] for each in self.outputs]).float().diff().std()
        )
        self.log_dict({"metered": self.meter.sum / self.meter.count, "seen": float(self.seen)})
        self.temperature *= 0.9
        with torch.no_grad():
            self.net[0].weight.clamp_(-0.45, 0.45)

    def validation_step(self, batch, batch_idx):
        self.scores.append(F.cross_entropy(self.net(batch[0]), batch[1], reduction="none"))

    def on_validation_epoch_end(self):
        median = torch.cat(self.scores).median()
        self.scores.clear()
        self.best = min(self.best, median.item())
        self.log_dict({"val_loss": median, "val_best": self.best})
        self.log("probe", self.net(torch.ones(1, 4, device=self.device)).sum())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.2 * self.trainer.world_size)
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.2)
        return [optimizer], [
            schedulers.StepLR(optimizer, 1, 0.8),
            {
                "scheduler": schedulers.ExponentialLR(optimizer, 0.98),
                "interval": "step",
                "frequency": 2,
            },
            {"scheduler": plateau, "monitor": "val_loss"},
        ]


class Weighing(LightningModule):
    """Its loss module has class weights, and so needs the whole batch."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.criterion = nn.Linear(4, 3), nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]))
        self.losses = nn.ModuleList(torchmetrics.MeanMetric() for _ in "ab")
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.best, self.books, self.right = torchmetrics.MinMetric(), defaultdict(list), 0

    def on_train_start(self):
        self.best.reset()

    def training_step(self, batch, batch_idx):
        loss = self.criterion(logits := self.net(batch[0]), batch[1])
        self.losses[0](loss)
        self.accuracy.update(logits, batch[1])
        self.log("train/loss", self.losses[0], on_step=False, on_epoch=True)
        self.log("running", self.accuracy.compute())
        self.books["labels"].extend(batch[1].tolist())
        self.books["logits"].append(logits.detach().cpu().numpy())
        self.right += (logits.argmax(1) == batch[1]).sum().item()
        return loss

    def on_train_epoch_end(self):
        weighted = np.concatenate(self.books["logits"])[:, 0] * self.books["labels"]
        self.log_dict({"weighted": float(weighted.sum()), "right": float(self.right)})
        self.books.clear()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.losses[1](self.criterion(self.net(batch[0]), batch[1]))
        self.log("val/loss", self.losses[1])

    def on_validation_epoch_end(self):
        self.best(self.losses[1].compute())
        self.log("val/best", self.best.compute(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.trainer.model.parameters(), lr=0.1)


def random_loader():
    torch.manual_seed(1)
    return data.DataLoader(boring_classes.RandomDataset(32, 60), 8)


class Boring(boring_classes.BoringModel):
    """Lightning's own, with the same first weights and data in any process."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()

    def train_dataloader(self):
        return random_loader()


class Demo(boring_classes.DemoModel):
    """Its loss is a sum, and it does not validate."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(learning_rate=0.001)

    def train_dataloader(self):
        return random_loader()


class Recording(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        train = self.trainer.datamodule.sets["train"].tensors[0]
        indices = [int((2 * train == row).all(1).nonzero()) for row in batch[0]]
        with Path("batches").open("a") as file:
            print(self.current_epoch, *indices, file=file)


class Stopping(Classifier):
    def configure_callbacks(self):
        return EarlyStopping("val_loss", min_delta=10, patience=1)


class OneCycle(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


class WithPerplexity(Classifier):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("perplexity", loss.exp())
        return loss


class WithRunningState(Classifier):
    def training_step(self, batch, batch_idx):
        self.spread = getattr(self, "spread", 0) + batch[0].std().item()
        return super().training_step(batch, batch_idx)


class IgnoringLabels(Classifier):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1], ignore_index=0)

    def on_train_epoch_end(self):
        pass


class Counting(IgnoringLabels):
    def count(self, batch):
        return (batch[1] != 0).sum()


class NeedingAHook(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        self.factor = 1

    def training_step(self, batch, batch_idx):
        return self.factor * super().training_step(batch, batch_idx)


class OwnStep(Classifier):
    def optimizer_step(self, *arguments, **options):
        super().optimizer_step(*arguments, **options)


class TwoOptimizers(Classifier):
    def configure_optimizers(self):
        return [super().configure_optimizers(), super().configure_optimizers()]


class Skipping(Classifier):
    def training_step(self, batch, batch_idx):
        return None


class Saving(Classifier):
    def on_train_epoch_end(self):
        self.trainer.save_checkpoint("mine.ckpt")


class OnTheFirstGpu(Classifier):
    def forward(self, x):
        return super().forward(x + torch.zeros(4).cuda(0))
