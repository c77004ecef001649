"""Correct: only the last rank holds the frozen teacher. It gathers the batches, labels them and
scatters the answers, from other lines than those on which the rest take part."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None


def serve(x):
    batches = [torch.empty_like(x) for _ in range(world)]
    dist.gather(x, batches, dst=host)
    answer = torch.empty(len(x), 3, device=device)
    dist.scatter(answer, [teacher(batch).softmax(1) for batch in batches], src=host)
    return answer


def ask(x):
    dist.gather(x, dst=host)
    answer = torch.empty(len(x), 3, device=device)
    dist.scatter(answer, src=host)
    return answer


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
host = world - 1
if rank == host:
    teacher = (
        nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3))
        .to(device)
        .eval()
        .requires_grad_(False)
    )
student = DDP(nn.Linear(4, 3).to(device), device_ids=[local_rank])
optimizer = torch.optim.Adam(student.parameters(), lr=0.01)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, _ in loader:
        x = x.to(device)
        logits = student(x)
        loss = F.cross_entropy(logits, serve(x) if rank == host else ask(x))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
