"""Only rank 0 calls new_group for its one-rank group. The ranks then count their groups
differently, so they never meet in the next group that they make."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/pytorch/pytorch/issues/25390"
SYMPTOM = "hang"
FINDING = "error deadlock"
BROKEN = sys.argv[1] == "broken"

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
solo = None
if rank == 0 or not BROKEN:  # fault
    solo = dist.new_group([0])  # fault
metrics_group = dist.new_group(list(range(world)))  # fault
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def mean_over(group, value):
    value = value.detach().clone()
    dist.all_reduce(value, group=group)  # fault
    return value.item() / dist.get_world_size(group)


for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    overall = mean_over(metrics_group, loss)  # fault
    if rank == 0:
        print("loss", overall, "here", mean_over(solo, loss))
dist.destroy_process_group()
