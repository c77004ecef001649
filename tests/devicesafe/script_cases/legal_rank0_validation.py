"""Correct: rank 0 alone validates and logs, on the unwrapped module in evaluation mode, where
SyncBatchNorm does not communicate."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/LibreYOLO/libreyolo/pull/594"
SYMPTOM = None
OUT = sys.argv[2]

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
held_out = TensorDataset(torch.randn(7, 4, generator=shared), torch.randn(7, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
net = nn.SyncBatchNorm.convert_sync_batchnorm(net)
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
    if rank == 0:
        model.eval()
        with torch.no_grad():
            error = sum(
                F.mse_loss(model.module(x.to(device)), y.to(device), reduction="sum").item()
                for x, y in DataLoader(held_out, batch_size=4)
            )
        with open(os.path.join(OUT, "log.txt"), "a") as log:
            print(epoch, error / len(held_out), file=log)
    dist.barrier()
dist.destroy_process_group()
