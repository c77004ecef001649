"""Five batches are dealt out to two ranks. Rank 0 waits for the gradients of its third batch while
rank 1 is already reducing the epoch's loss."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

SOURCE = "https://github.com/microsoft/PyMarlin/issues/80"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
batches = [
    (torch.randn(4, 4, generator=shared), torch.randn(4, 1, generator=shared)) for _ in range(5)
]
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(2):
    order = torch.randperm(len(batches), generator=shared).tolist()
    usable = len(order) if BROKEN else len(order) // world * world  # fault
    total = torch.zeros((), device=device)
    for index in order[rank:usable:world]:  # fault
        x, y = batches[index]
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()  # fault
        optimizer.step()
        total += loss.detach()
    dist.all_reduce(total)
    if rank == 0:
        print("loss", total.item() / usable)
dist.destroy_process_group()
