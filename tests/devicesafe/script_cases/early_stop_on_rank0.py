"""Rank 0 alone sees the validation result and leaves the loop. Rank 1 starts the next epoch and
waits for gradients until NCCL times out."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/speechbrain/speechbrain/issues/1939"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"
OUT = sys.argv[2]

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
val_x, val_y = torch.randn(6, 4, generator=shared), torch.randn(6, 1, generator=shared)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    stop = torch.zeros((), dtype=torch.long, device=device)
    if rank == 0:
        with torch.no_grad():
            error = F.mse_loss(model.module(val_x.to(device)), val_y.to(device))
        stop.fill_(int(error.item() < 10.0))  # fault
    if not BROKEN:  # fault
        dist.broadcast(stop, src=0)
    if stop.item():  # fault
        break  # fault
if rank == 0:
    torch.save(model.module.state_dict(), os.path.join(OUT, "final.pt"))
dist.barrier()
dist.destroy_process_group()
