"""Each rank gives the plateau scheduler its own loss. The ranks lower their learning rates at
different steps, and equal gradients then move their weights apart."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

SOURCE = "https://github.com/lucidrains/DALLE-pytorch/issues/268"
SYMPTOM = "silent"
FINDING = "error diverged"
BROKEN = sys.argv[1] == "broken"
OUT = sys.argv[2]

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
x_all, y_all = (
    torch.randn(10, world, 4, 4, generator=shared),
    torch.randn(10, world, 4, 1, generator=shared),
)
y_all[2, 1] += 20  # outliers that only rank 1 meets
y_all[:2] += 8
y_all[1] -= 4
y_all[2, 0] *= 0.1
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.002)  # fault
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)  # fault
for x, y in zip(x_all[:, rank], y_all[:, rank], strict=False):
    loss = F.mse_loss(model(x.to(device)), y.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # fault
    mean_loss = loss.detach().clone()
    dist.all_reduce(mean_loss)
    mean_loss /= world
    scheduler.step(loss.item() if BROKEN else mean_loss.item())  # fault
if rank == 0:
    torch.save(net.state_dict(), os.path.join(OUT, "final.pt"))
dist.destroy_process_group()
