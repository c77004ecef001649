"""The cross-correlation matrix is summed over the ranks with the plain all_reduce, which autograd
does not see. The loss is right, but the other ranks' share of the gradient is lost."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/lightly-ai/lightly/issues/1977"
SYMPTOM = "silent"
FINDING = "warning cut_gradient"
BROKEN = sys.argv[1] == "broken"


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        tensor = tensor.clone()
        dist.all_reduce(tensor)
        return tensor

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad)
        return grad


def redundancy_loss(a, b):
    a, b = ((z - z.mean(0)) / (z.std(0) + 1e-4) for z in (a, b))
    correlation = a.T @ b / (len(a) * dist.get_world_size())
    if BROKEN:
        dist.all_reduce(correlation)  # fault
    else:
        correlation = SumOverRanks.apply(correlation)
    return (correlation - torch.eye(len(correlation), device=a.device)).square().mean()


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(48, 4, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 6))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        views = x.to(device).repeat(2, 1)
        loss = redundancy_loss(*model(views + 0.1 * torch.randn_like(views)).chunk(2))  # fault
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
