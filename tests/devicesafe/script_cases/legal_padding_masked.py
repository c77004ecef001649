"""Correct: the sample that the validation sampler repeats gets weight zero, so the reduced sums
count each sample once."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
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
held_out = TensorDataset(torch.randn(9, 4, generator=shared), torch.randn(9, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
val_loader = DataLoader(held_out, batch_size=2, sampler=DistributedSampler(held_out, shuffle=False))
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    model.train()
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    sums, done = torch.zeros(2, device=device), 0
    with torch.no_grad():
        for x, y in val_loader:
            position = (done + torch.arange(len(x), device=device)) * world + rank
            real = (position < len(held_out)).float()
            sums[0] += ((net(x.to(device)) - y.to(device)).square().flatten() * real).sum()
            sums[1] += real.sum()
            done += len(x)
    dist.all_reduce(sums)
    assert int(sums[1]) == len(held_out)
    if rank == 0:
        print(epoch, (sums[0] / sums[1]).item())
dist.destroy_process_group()
