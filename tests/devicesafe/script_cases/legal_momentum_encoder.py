"""Correct: the key encoder is outside DDP and follows the trained one by a moving average. Its keys
need no gradient, and they are gathered into a queue that grows until it is full."""

import copy
import os
from collections import deque

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(48, 4, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
teacher = copy.deepcopy(net).requires_grad_(False)
queue = deque([F.normalize(torch.randn(8, 8, generator=shared)).to(device)], maxlen=6)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        x = x.to(device)
        queries = F.normalize(model(x + 0.1 * torch.randn_like(x)))
        with torch.no_grad():
            for slow, fast in zip(teacher.parameters(), net.parameters(), strict=False):
                slow.lerp_(fast, 0.01)
            keys = F.normalize(teacher(x + 0.1 * torch.randn_like(x)))
            parts = [torch.empty_like(keys) for _ in range(world)]
            dist.all_gather(parts, keys)
        logits = torch.cat(
            [(queries * keys).sum(1, keepdim=True), queries @ torch.cat(list(queue)).T], 1
        )
        loss = F.cross_entropy(logits / 0.2, torch.zeros(len(x), dtype=torch.long, device=device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        queue.append(torch.cat(parts))
dist.destroy_process_group()
