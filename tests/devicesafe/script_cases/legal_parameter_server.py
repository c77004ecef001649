"""Correct: both ranks compute gradients, but only rank 0 has an optimizer. The gradients are
reduced to it, and the other rank fetches the weights every second step and works on stale ones
between."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
optimizer = torch.optim.Adam(net.parameters(), lr=0.01) if rank == 0 else None


@torch.no_grad()
def publish():
    for p in net.parameters():
        if rank == 0:
            for worker in range(1, world):
                dist.send(p.detach(), dst=worker)
        else:
            dist.recv(p.detach(), src=0)


step = 0
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        if step % 2 == 0:
            publish()
        net.zero_grad()
        (F.mse_loss(net(x.to(device)), y.to(device)) / world).backward()
        for p in net.parameters():
            dist.reduce(p.grad, dst=0)
        if optimizer:
            optimizer.step()
        step += 1
publish()
dist.destroy_process_group()
