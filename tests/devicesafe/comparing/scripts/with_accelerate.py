"""A correct accelerate script with dropout, BatchNorm, accumulation and checkpoints."""

import os
import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

OUT, ON = sys.argv[1], set(sys.argv[2:])


def points(count):
    features = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
    return TensorDataset(features, features[:, :3].argmax(1))


seedable = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=1)
accelerator = Accelerator(
    mixed_precision="bf16", gradient_accumulation_steps=2, dataloader_config=seedable
)
set_seed(0, device_specific="same_seed" not in ON)
layers = [nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)]
model, data = nn.Sequential(*layers), points(48)
sampler = DistributedSampler(data) if "split_twice" in ON else None  # split_twice
loader = DataLoader(data, 4, shuffle=sampler is None, sampler=sampler)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
steps = 3 * len(loader) // 2
model, optimizer, loader, held_out = accelerator.prepare(
    model, optimizer, loader, DataLoader(points(22), 4)
)
if "fast" in ON:
    steps = 3 * len(loader) // 2
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer.optimizer, 1.0, 0.0, steps)  # fast
scheduler = accelerator.prepare(scheduler)

saved = sorted(os.listdir(OUT))
if saved:
    accelerator.load_state(os.path.join(OUT, saved[-1]))
for epoch in range(len(saved), 3):
    loader.set_epoch(epoch)
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = F.cross_entropy(model.train()(x), y)  # same_seed
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    losses = []
    with torch.no_grad():
        for x, y in held_out:
            own = F.cross_entropy(model.eval()(x), y, reduction="none")
            losses += accelerator.gather_for_metrics(own).tolist()
    accelerator.print(f"epoch {epoch}: loss {loss:.3f}, val_loss {sum(losses) / len(losses):.5f}")
    accelerator.save_state(os.path.join(OUT, f"epoch{epoch}"))
    accelerator.wait_for_everyone()
accelerator.end_training()
