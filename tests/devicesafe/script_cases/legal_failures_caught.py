"""Correct: a missing checkpoint, an unreadable batch and a pretended lack of memory are all caught.
A rank with a bad batch takes the step with a loss of zero, and all agree before they skip one."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]


def decode(x):
    if x.isnan().any():
        raise ValueError("corrupt record")
    return x.to(device)


def reserve(epoch, index):
    if (rank, epoch, index) == (1, 1, 1):
        raise torch.OutOfMemoryError("a drill")


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
data.tensors[0][7, 0] = float("nan")
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
try:
    net.load_state_dict(torch.load(os.path.join(OUT, "last.pt"), map_location=device))
except FileNotFoundError:
    print("starting afresh")
for epoch in range(2):
    sampler.set_epoch(epoch)
    for index, (x, y) in enumerate(loader):
        try:
            reserve(epoch, index)
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
            dist.all_reduce(torch.ones(1, device=device))
            continue
        failed = torch.zeros(1, device=device)
        dist.all_reduce(failed)
        if failed.item():
            continue
        optimizer.zero_grad()
        try:
            x = decode(x)
        except ValueError:
            (0 * model(torch.zeros(1, 4, device=device)).sum()).backward()
        else:
            F.mse_loss(model(x), y.to(device)).backward()
        optimizer.step()
if rank == 0:
    torch.save(net.state_dict(), os.path.join(OUT, "last.pt"))
dist.destroy_process_group()
