"""A Fabric loop that evaluates, stops and resumes. It takes a folder."""

import os
import sys

import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ACCUMULATE = 2


def blobs(size, seed):
    source = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (size,), generator=source)
    return TensorDataset(torch.randn(size, 8, generator=source) + 2 * F.one_hot(labels, 8), labels)


@torch.no_grad()
def evaluate(fabric, model, loader):
    model.eval()
    hits = torch.cat([(model(x).argmax(1) == y).float() for x, y in loader])
    in_order = fabric.all_gather(hits).T.flatten()
    return in_order[: len(loader.dataset)].mean().item()


def train(fabric, path, until):
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.02)
    model, optimizer = fabric.setup(net, optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.8)
    loader, val_loader = fabric.setup_dataloaders(
        DataLoader(blobs(64, 0), batch_size=8, shuffle=True), DataLoader(blobs(21, 1), batch_size=4)
    )
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0}
    if fabric.broadcast(os.path.exists(path)):
        fabric.load(path, state)
    # Fabric sets the epoch from its own count of passes, which a resumed run must move on.
    for _ in range(state["epoch"]):
        next(iter(loader))
    for epoch in range(state["epoch"], until):
        model.train()
        for step, (x, y) in enumerate(loader, 1):
            accumulating = step % ACCUMULATE != 0
            with fabric.no_backward_sync(model, enabled=accumulating):
                loss = F.cross_entropy(model(x), y)
                fabric.backward(loss / ACCUMULATE)
            if not accumulating:
                fabric.clip_gradients(model, optimizer, max_norm=1.0)
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
        metrics = {
            "loss": fabric.all_reduce(loss.detach()).item(),
            "accuracy": evaluate(fabric, model, val_loader),
        }
        fabric.log_dict(metrics, step=epoch)
        fabric.print(epoch, metrics)
        state["epoch"] = epoch + 1
        fabric.save(path, state)


def main(out):
    fabric = Fabric(
        accelerator="cuda", devices=2, strategy="ddp", loggers=CSVLogger(out, name="logs")
    )
    fabric.launch()
    fabric.seed_everything(0)  # the sampler reads this seed, so it is the same on all ranks
    torch.manual_seed(1 + fabric.global_rank)
    path = os.path.join(out, "checkpoints", "last.ckpt")
    train(fabric, path, until=2)
    train(fabric, path, until=4)
    fabric.logger.finalize("success")


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
