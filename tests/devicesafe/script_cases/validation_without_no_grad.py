"""Validation runs with autograd on and adds up its losses as tensors. Every batch's activations
stay on the GPU until the end, so memory grows with each one."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/skorch-dev/skorch/issues/218"
SYMPTOM = "silent"
FINDING = "warning memory_growth"
BROKEN = sys.argv[1] == "broken"


def validate():
    net.eval()
    total = 0
    with torch.set_grad_enabled(BROKEN):  # fault
        for x, y in val_loader:  # fault
            prediction = net(x.to(device))  # fault
            total = total + F.mse_loss(prediction, y.to(device))  # fault
    net.train()
    total = total.detach()
    dist.all_reduce(total)
    return total.item() / world / len(val_loader)


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
held_out = TensorDataset(
    torch.randn(2560, 4, generator=shared), torch.randn(2560, 1, generator=shared)
)
val_loader = DataLoader(
    held_out, batch_size=32, sampler=DistributedSampler(held_out, shuffle=False)
)
net = nn.Sequential(nn.Linear(4, 1024), nn.GELU(), nn.Linear(1024, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print("validation", validate())  # fault
dist.destroy_process_group()
