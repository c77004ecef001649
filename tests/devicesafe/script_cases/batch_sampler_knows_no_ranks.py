"""A home-made batch sampler groups neighbouring recordings and shuffles the groups. It was written
for one GPU, so every rank goes through all of them, in its own order."""

import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, Sampler

SOURCE = "https://github.com/openspeech-team/openspeech/issues/149"
SYMPTOM = "silent"
FINDING = "warning overlap"
BROKEN = sys.argv[1] == "broken"


class Recordings(Dataset):
    def __init__(self):
        rng = np.random.default_rng(0)
        self.rows = [
            {"audio": rng.normal(size=4).astype("float32"), "label": i % 3} for i in range(24)
        ]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Bins(Sampler):
    def __init__(self, size, batch_size):
        self.bins = [  # fault
            list(range(start, start + batch_size)) for start in range(0, size, batch_size)
        ]
        self.epoch = 0

    def __iter__(self):
        bins = list(self.bins)
        if BROKEN:  # fault
            random.shuffle(bins)  # fault
            return iter(bins)  # fault
        random.Random(self.epoch).shuffle(bins)
        return iter(bins[rank::world])


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
random.seed(100 + rank)
data = Recordings()
bins = Bins(len(data), 4)  # fault
loader = DataLoader(data, batch_sampler=bins)  # fault
model = DDP(nn.Linear(4, 3).to(device), device_ids=[local_rank])
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(2):
    bins.epoch = epoch
    for batch in loader:  # fault
        loss = F.cross_entropy(model(batch["audio"].to(device)), batch["label"].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
