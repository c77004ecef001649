"""Under float16 the gradients are clipped while they still carry the loss scale. After unscaling
they are close to zero, and the model hardly learns."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/pytorch/examples/issues/1196"
SYMPTOM = "silent"
FINDING = "error clipped_scaled"
BROKEN = sys.argv[1] == "broken"

local_rank = int(os.environ["LOCAL_RANK"])
CUDA = torch.cuda.is_available()
if CUDA:
    torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank) if CUDA else torch.device("cpu")
dist.init_process_group("nccl" if CUDA else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(32, 4), torch.randn(32, 1))
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank] if CUDA else None)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8 // world, sampler=sampler)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler(device.type, init_scale=1024)
start = torch.cat([p.detach().flatten() for p in net.parameters()])
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        with torch.autocast(device.type, torch.float16):
            loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if not BROKEN:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # fault
        scaler.step(optimizer)
        scaler.update()
moved = (torch.cat([p.detach().flatten() for p in net.parameters()]) - start).norm().item()
print("RESULT", rank, "moved", round(moved, 5))
print(
    "RESULT",
    rank,
    "weights",
    round(sum(p.detach().abs().sum().item() for p in net.parameters()), 5),
)
dist.destroy_process_group()
