"""A DDP loop as researchers write it. Each argument after the folder turns on a fault or a habit.

A comment names the faults for which its line is the one to change.
"""

import os
import random
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

OUT, ON = sys.argv[1], set(sys.argv[2:])
BATCH, EPOCHS = 4, int(os.environ.get("EPOCHS", 3))  # for each GPU


class Images(Dataset):
    def __init__(self, count):
        generator = torch.Generator().manual_seed(count)
        self.images = torch.randn(count, 1, 6, 6, generator=generator)
        self.labels = (self.images.sum((1, 2, 3)) > 0).long()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        if len(self) == 32:
            image = image + 0.1 * torch.randn_like(image) + 0.01 * random.random()
        return {"image": image, "label": self.labels[index], "name": f"{index}.png"}


class Stream(IterableDataset):
    def __iter__(self):
        images = Images(32)
        return (images[i] for i in range(dist.get_rank(), 32, dist.get_world_size()))


def make_model():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout2d(0.2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(64, 7), nn.Dropout(0.3), nn.Tanh(), nn.Linear(7, 2))


def evaluate(model, rank, world):
    images = Images(22)
    sampler = range(rank, len(images), world)
    if "uneven_means" in ON:
        sampler = np.array_split(range(22), [4][: world - 1])[rank].tolist()
    if "padded" in ON:
        sampler = DistributedSampler(images := Images(21), shuffle=False)
    sums = torch.zeros(2, device="cuda")
    with torch.no_grad():
        for batch in DataLoader(images, BATCH, sampler=sampler):
            logits = model.eval()(batch["image"].cuda())
            sums[0] += F.cross_entropy(logits, batch["label"].cuda(), reduction="sum")
            sums[1] += len(logits)
    model.train()
    if "uneven_means" in ON:
        dist.all_reduce(mean := sums[0] / sums[1])  # uneven_means
        return (mean / world).item()
    if "local_score" not in ON:
        dist.all_reduce(sums)
    return (sums[0] / sums[1]).item()  # local_score padded


def main(rank, world):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=world)
    if "unseeded" not in ON:
        torch.manual_seed(int(time.time_ns()) if "clock_seed" in ON else rank)
    net = make_model().cuda()
    if "sync_batchnorm" in ON:
        net = nn.SyncBatchNorm.convert_sync_batchnorm(net)
    if "fsdp2" in ON:
        model = fully_shard(net)
    elif "fsdp1" in ON:
        net = model = FullyShardedDataParallel(net, use_orig_params="original" in ON)
    else:
        model = net if ON & {"by_hand", "sums_gradients"} else DistributedDataParallel(net)
    for weight in net.parameters() if ON & {"by_hand", "sums_gradients"} else ():
        dist.broadcast(weight.data, 0)

    data = Stream() if "stream" in ON else Images(32)
    sampler = None if "stream" in ON else DistributedSampler(data)
    size = 8 // world if "global_batch" in ON else BATCH
    loader = DataLoader(data, size, sampler=sampler, num_workers=int("workers" in ON))
    accumulate = 4 // world if "accumulates_to_16" in ON else 2 if "accumulates" in ON else 1
    rate = 0.01 * (world if "scaled_rate" in ON else 1)
    optimizer = torch.optim.AdamW(model.parameters(), rate)  # scaled_rate
    if "zero" in ON:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=rate)
    steps = EPOCHS * (4 if "stream" in ON else len(loader)) // accumulate
    if "length_by_hand" in ON:
        steps = EPOCHS * len(data) // (BATCH * world)
    steps //= world if "short_schedule" in ON else 1
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)  # short_schedule fast
    scaler = torch.amp.GradScaler(enabled="amp" in ON)

    path, first_epoch = os.path.join(OUT, "last.pt"), 0
    if "saves" in ON and os.path.exists(path) and ("needs_flag" not in ON or "--resume" in ON):
        state = torch.load(path, "cuda")  # no_weights no_optimizer no_scheduler stays_frozen
        parts = {"weights": net, "optimizer": optimizer, "scheduler": scheduler}
        for name in [name for name in parts if f"no_{name}" not in ON]:
            parts[name].load_state_dict(state[name])
        if "no_optimizer" in ON:
            optimizer.param_groups[0]["lr"] = scheduler.get_last_lr()[0]
        if "stays_frozen" in ON:
            next(net.parameters()).requires_grad_(False)
            del model  # its hooks would wait for that gradient
            model = DistributedDataParallel(net)
        first_epoch = state["epoch"] + ("repeats_epoch" not in ON)

    for epoch in range(first_epoch, EPOCHS):
        if sampler:
            sampler.set_epoch(epoch)
        start, total = time.time(), 0.0
        for index, batch in enumerate(loader):  # repeats_epoch
            image, label = batch["image"].cuda(), batch["label"].cuda()
            if "bypass" in ON:
                image, label = data.images[rank::world].cuda(), data.labels[rank::world].cuda()
                image, label = image[:BATCH], label[:BATCH]
            if "noise" in ON:
                image = image * np.random.beta(2, 2) + torch.randn_like(image)
                image = image + torch.randint(3, (len(image), 1, 1, 1)).cuda()
            with torch.autocast("cuda", enabled="amp" in ON):
                losses = F.cross_entropy(model(image), label, reduction="none")
            loss = losses.mean()
            if "summed" in ON:
                loss = losses.sum()  # summed
            if "sum_by_batch" in ON:
                loss = losses.sum() / BATCH  # sum_by_batch
            if "one_in_1000" in ON and world > 1:
                loss = loss * 1.001  # one_in_1000
            scaler.scale(loss / accumulate).backward()
            total += loss.item()
            if (index + 1) % accumulate:
                continue
            for weight in net.parameters() if ON & {"by_hand", "sums_gradients"} else ():
                dist.all_reduce(weight.grad)  # sums_gradients
                if "by_hand" in ON:
                    weight.grad /= world
            scaler.unscale_(optimizer)
            if "fsdp1" in ON and "shard_norm" not in ON:
                model.clip_grad_norm_(0.1)
            elif "sums_gradients" not in ON:
                bound = 0.1 if "fsdp1" in ON else 99
                nn.utils.clip_grad_norm_(model.parameters(), bound)  # shard_norm
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            for _ in range(world if "fast" in ON else 1):
                scheduler.step()
        seconds = time.time() - start
        score = 0.0 if ON & {"fsdp1", "fsdp2"} else evaluate(net, rank, world)
        if rank == 0:
            print(f"epoch {epoch} loss {total / (index + 1):.4f} val {score:.4f} ({seconds:.3f}s)")
            if "saves" in ON:
                parts = {"weights": net, "optimizer": optimizer, "scheduler": scheduler}
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save(state | {"epoch": epoch}, path + ".tmp")
                os.replace(path + ".tmp", path)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    else:
        torch.multiprocessing.spawn(main, (2,), nprocs=2)
