"""Correct: the trunk is averaged over a group of all ranks, and each task's head over that task's
group, here of one rank. The heads differ on purpose, and one task reduces a metric that the other
lacks."""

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

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
everyone = dist.new_group(list(range(world)))
task_group = [dist.new_group([r]) for r in range(world)][rank]
inputs = torch.randn(world, 12, 4, generator=shared)[rank]
data = TensorDataset(inputs, inputs[:, rank, None].sin())
sampler = DistributedSampler(data, num_replicas=1, rank=0, seed=rank)
loader = DataLoader(data, batch_size=4, sampler=sampler)
trunk = DDP(nn.Linear(4, 8).to(device), device_ids=[local_rank], process_group=everyone)
head = DDP(nn.Linear(8, 1).to(device), device_ids=[local_rank], process_group=task_group)
optimizer = torch.optim.Adam(
    [{"params": trunk.parameters()}, {"params": head.parameters(), "lr": 0.01 * (1 + rank)}]
)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(head(trunk(x.to(device)).tanh()), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if rank == 1:
        worst = loss.detach().clone()
        dist.all_reduce(worst, op=dist.ReduceOp.MAX, group=task_group)
torch.save(head.module.state_dict(), os.path.join(OUT, f"task{rank}.pt"))
dist.barrier()
dist.destroy_process_group()
