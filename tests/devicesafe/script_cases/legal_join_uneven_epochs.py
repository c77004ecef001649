"""Correct: the ranks have different numbers of batches, and the longer one changes with the epoch.
Join stands in for the rank that has finished and shares the final weights."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

SOURCE = None
SYMPTOM = None

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
batches = [
    (torch.randn(4, 4, generator=shared), torch.randn(4, 1, generator=shared)) for _ in range(8)
]
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(3):
    order = torch.randperm(len(batches), generator=shared).tolist()
    mine = order[:5] if (rank + epoch) % 2 == 0 else order[5:]
    sums = torch.zeros(2, device=device)
    with Join([model]):
        for index in mine:
            x, y = batches[index]
            loss = F.mse_loss(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            sums[0] += loss.detach()
            sums[1] += 1
    dist.all_reduce(sums)
    if rank == 0:
        print(epoch, (sums[0] / sums[1]).item())
dist.destroy_process_group()
