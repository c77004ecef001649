"""Correct: no collective touches the gradients. Their chunks go round a ring by batched sends and
receives, first to be summed and then to be shared."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None


def pass_on(chunk):
    received = torch.empty_like(chunk)
    calls = [
        dist.P2POp(dist.isend, chunk, (rank + 1) % world),
        dist.P2POp(dist.irecv, received, (rank - 1) % world),
    ]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    return received


def ring_mean(flat):
    chunks = [chunk.clone() for chunk in F.pad(flat, (0, -len(flat) % world)).chunk(world)]
    for turn in range(world - 1):
        chunks[(rank - turn - 1) % world] += pass_on(chunks[(rank - turn) % world])
    for turn in range(world - 1):
        chunks[(rank - turn) % world] = pass_on(chunks[(rank - turn + 1) % world])
    return torch.cat(chunks)[: len(flat)] / world


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
parameters = list(model.parameters())
optimizer = torch.optim.SGD(parameters, lr=0.05, momentum=0.9)
dist.barrier()
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        grads = torch.autograd.grad(F.mse_loss(model(x.to(device)), y.to(device)), parameters)
        mean = ring_mean(torch.cat([g.flatten() for g in grads]))
        for p, piece in zip(parameters, mean.split([p.numel() for p in parameters]), strict=False):
            p.grad = piece.view_as(p)
        optimizer.step()
dist.destroy_process_group()
