"""DistributedSampler repeats a sample to even out seven among two ranks. The validation result
counts it twice and depends on the number of GPUs."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/pytorch/pytorch/issues/25162"
SYMPTOM = "silent"
FINDING = "warning padding"
BROKEN = sys.argv[1] == "broken"

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
held_out = TensorDataset(torch.randn(7, 4, generator=shared), torch.randn(7, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
share = DistributedSampler(held_out, shuffle=False) if BROKEN else range(rank, 7, world)  # fault
val_loader = DataLoader(held_out, batch_size=2, sampler=share)  # fault
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    model.train()
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    sums = torch.zeros(2, device=device)
    with torch.no_grad():
        for x, y in val_loader:  # fault
            sums[0] += F.mse_loss(model.module(x.to(device)), y.to(device), reduction="sum")
            sums[1] += len(x)
    dist.all_reduce(sums)
    if rank == 0:
        print("validation", (sums[0] / sums[1]).item(), "on", int(sums[1]), "samples")
dist.destroy_process_group()
