"""The contrastive loss compares local queries with keys gathered from all ranks. Plain all_gather
is outside autograd, so no gradient flows through any key."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather as all_gather_with_grad
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/huggingface/accelerate/issues/1154"
SYMPTOM = "silent"
FINDING = "warning cut_gradient"
BROKEN = sys.argv[1] == "broken"

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 4, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for a, b in loader:
        queries, keys = F.normalize(model(torch.cat([a, b]).to(device))).chunk(2)
        if BROKEN:
            parts = [torch.empty_like(keys) for _ in range(world)]
            dist.all_gather(parts, keys.contiguous())  # fault
        else:
            parts = all_gather_with_grad(keys.contiguous())
        labels = torch.arange(len(a), device=device) + rank * len(a)
        loss = F.cross_entropy(10 * queries @ torch.cat(parts).T, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
