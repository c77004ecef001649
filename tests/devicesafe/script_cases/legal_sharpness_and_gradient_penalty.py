"""Correct: each rank climbs along its own unaveraged gradient, takes the averaged gradient there,
with a penalty on the input's slope, and restores its weights before the step."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None


def objective(x, y):
    x = x.clone().requires_grad_()
    prediction = model(x)
    (slope,) = torch.autograd.grad(prediction.sum(), x, create_graph=True)
    return F.mse_loss(prediction, y) + 0.1 * slope.square().sum(1).mean()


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
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        with model.no_sync():
            objective(x, y).backward()
        with torch.no_grad():
            before = [p.clone() for p in net.parameters()]
            norm = torch.stack([p.grad.norm() for p in net.parameters()]).norm()
            for p in net.parameters():
                p += 0.05 * p.grad / (norm + 1e-12)
        optimizer.zero_grad()
        objective(x, y).backward()
        with torch.no_grad():
            for p, old in zip(net.parameters(), before, strict=False):
                p.copy_(old)
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
