"""Correct: each rank owns different classes of a one-against-all head, so those weights are outside
DDP and differ on purpose. Features are gathered without autograd and their gradient is sent back
by hand."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/deepinsight/insightface/issues/1430"
SYMPTOM = None
OUT = sys.argv[2]

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(
    torch.randn(24, 4, generator=shared), torch.randint(3 * world, (24,), generator=shared)
)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
model = DDP(nn.Linear(4, 8).to(device), device_ids=[local_rank])
head = nn.Linear(8, 3).to(device)
classes = torch.arange(3, device=device) + 3 * rank
optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        features, y = model(x.to(device)), y.to(device)
        parts, labels = ([torch.empty_like(t) for _ in range(world)] for t in (features, y))
        dist.all_gather(parts, features.detach())
        dist.all_gather(labels, y)
        everyone = torch.cat(parts).requires_grad_()
        target = (torch.cat(labels)[:, None] == classes).float()
        F.binary_cross_entropy_with_logits(head(everyone), target).backward()
        dist.all_reduce(everyone.grad)
        features.backward(everyone.grad.chunk(world)[rank] * world)
        optimizer.step()
torch.save(head.state_dict(), os.path.join(OUT, f"head_rank{rank}.pt"))
dist.destroy_process_group()
