"""Correct: cross-validation trains a new model for each fold and learning rate, for one epoch with
the same sampler seed so that the runs compare. One fold's validation samples are another's training
data."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

SOURCE = None
SYMPTOM = None


def trial(train, held_out, rate):
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    model = DDP(net.to(device), device_ids=[local_rank])
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    for x, y in DataLoader(train, batch_size=4, sampler=DistributedSampler(train, drop_last=True)):
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    error = torch.zeros((), device=device)
    with torch.no_grad():
        for x, y in DataLoader(Subset(held_out, range(rank, len(held_out), world)), batch_size=4):
            error += F.mse_loss(net(x.to(device)), y.to(device), reduction="sum")
    dist.all_reduce(error)
    return error.item() / len(held_out)


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(26, 4, generator=shared), torch.randn(26, 1, generator=shared))
folds = [part.tolist() for part in torch.randperm(26, generator=shared).tensor_split(3)]
for fold in folds:
    rest = [index for index in range(26) if index not in fold]
    for rate in (0.01, 0.1):
        error = trial(Subset(data, rest), Subset(data, fold), rate)
        if rank == 0:
            print(rate, error)
dist.destroy_process_group()
