"""Correct: each rank adapts a copy of the model to its own task with a fresh optimizer, several
times over the same few samples. Only the averaged change reaches the shared model."""

import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

SOURCE = None
SYMPTOM = None
MISTAKEN_WARNING = "overlap"  # the ranks share their inputs, and differ only in the targets

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
meta = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
torch.manual_seed(100 + rank)
outer = torch.optim.Adam(meta.parameters(), lr=0.01)
grid = torch.linspace(-2, 2, 8, device=device)[:, None]
for _ in range(5):
    y = torch.sin(grid + 3 * torch.rand(1, device=device))
    learner = copy.deepcopy(meta)
    inner = torch.optim.SGD(learner.parameters(), lr=0.05)
    for _ in range(3 + rank):
        inner.zero_grad()
        F.mse_loss(learner(grid), y).backward()
        inner.step()
    for slow, fast in zip(meta.parameters(), learner.parameters(), strict=False):
        slow.grad = (slow.detach() - fast.detach()) / world
        dist.all_reduce(slow.grad)
    outer.step()
    outer.zero_grad()
dist.destroy_process_group()
