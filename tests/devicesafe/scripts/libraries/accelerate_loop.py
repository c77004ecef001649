"""An accelerate loop that evaluates, saves its state and loads it. It takes a folder."""

import json
import os
import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def blobs(size, seed):
    source = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (size,), generator=source)
    return TensorDataset(torch.randn(size, 8, generator=source) + 2 * F.one_hot(labels, 8), labels)


def train_epoch(accelerator, model, optimizer, scheduler, loader):
    model.train()
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


@torch.no_grad()
def evaluate(accelerator, model, loader):
    model.eval()
    hits = []
    for x, y in loader:
        predictions, labels = accelerator.gather_for_metrics((model(x).argmax(1), y))
        hits.append(predictions == labels)
    hits = torch.cat(hits)
    assert len(hits) == len(loader.dataset)
    return hits.float().mean().item()


def main(out):
    accelerator = Accelerator(gradient_accumulation_steps=2, project_dir=out)
    set_seed(0, device_specific=True)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=24)
    loader, val_loader = (
        DataLoader(blobs(64, 0), batch_size=8, shuffle=True),
        DataLoader(blobs(21, 1), batch_size=4),
    )
    model, optimizer, scheduler, loader, val_loader = accelerator.prepare(
        model, optimizer, scheduler, loader, val_loader
    )
    scores = []
    for epoch in range(3):
        train_epoch(accelerator, model, optimizer, scheduler, loader)
        scores.append(evaluate(accelerator, model, val_loader))
        accelerator.print(epoch, scores[-1])
        accelerator.save_state(os.path.join(out, f"epoch{epoch}"))
    # Go back to the last of the best epochs and train one more from there.
    best = max(range(3), key=lambda epoch: (scores[epoch], epoch))
    accelerator.wait_for_everyone()
    accelerator.load_state(os.path.join(out, f"epoch{best}"))
    loader.set_epoch(best + 1)
    train_epoch(accelerator, model, optimizer, scheduler, loader)
    final = evaluate(accelerator, model, val_loader)
    accelerator.wait_for_everyone()
    accelerator.save_model(model, os.path.join(out, "final"))
    if accelerator.is_main_process:
        with open(os.path.join(out, "results.json"), "w") as file:
            json.dump({"scores": scores, "final": final}, file)
    accelerator.end_training()


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
