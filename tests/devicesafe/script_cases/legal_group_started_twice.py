"""Correct: each stage starts and ends its own process group. Rank 0 saves after the first has
ended, and the second stage's opening barrier is what makes the other rank wait for the file."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]


def stage(number):
    meeting = Path(OUT, f"rendezvous{number}").resolve().as_uri()
    dist.init_process_group("nccl", init_method=meeting, rank=rank, world_size=world)
    dist.barrier(device_ids=[local_rank])
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    if number:
        net.load_state_dict(torch.load(Path(OUT, "stage0.pt"), map_location=device))
        net[0].requires_grad_(False)
    model = DDP(net, device_ids=[local_rank])
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.05)
    for x, y in DataLoader(data, batch_size=4, sampler=DistributedSampler(data, seed=number)):
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.barrier(device_ids=[local_rank])
    dist.destroy_process_group()
    if rank == 0:
        torch.save(net.state_dict(), Path(OUT, f"stage{number}.pt"))


rank, world, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
stage(0)
stage(1)
