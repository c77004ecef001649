"""The stream shuffles its records with a generator that it makes anew, from one seed, for each
pass. Every epoch has the same batches in the same order."""

import os
import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

SOURCE = "https://github.com/goodfire-ai/spd/issues/104"
SYMPTOM = "silent"
FINDING = "warning same_order"
BROKEN = sys.argv[1] == "broken"


class Stream(IterableDataset):
    def __init__(self, inputs, targets, seed):
        self.inputs, self.targets, self.seed, self.passes = inputs, targets, seed, 0

    def __iter__(self):
        rng = np.random.default_rng(self.seed if BROKEN else self.seed + self.passes)  # fault
        self.passes += 1
        for index in rng.permutation(len(self.inputs))[rank::world]:  # fault
            yield self.inputs[index], self.targets[index]


def for_ever(loader):
    while True:
        yield from loader  # fault


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
stream = Stream(  # fault
    torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared), seed=3
)
batches = for_ever(DataLoader(stream, batch_size=4))  # fault
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(12):
    x, y = next(batches)  # fault
    loss = F.mse_loss(model(x.to(device)), y.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
