"""Correct: each rank has its own shard, so the same indices mean different samples and no
DistributedSampler is needed. The ranks take turns, between barriers, to add to one file."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
source = torch.Generator().manual_seed(500 + rank)
shard = os.path.join(OUT, f"shard{rank}.pt")
torch.save((torch.randn(12, 4, generator=source), torch.randn(12, 1, generator=source)), shard)
loader = DataLoader(TensorDataset(*torch.load(shard)), batch_size=4, shuffle=True)
history = os.path.join(OUT, "history.csv")
for epoch in range(2):
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    for turn in range(world):
        if turn == rank:
            with open(history, "w" if epoch == turn == 0 else "a") as file:
                print(epoch, rank, loss.item(), sep=",", file=file)
        dist.barrier()
with open(history) as file:
    assert len(file.readlines()) == 2 * world
dist.destroy_process_group()
