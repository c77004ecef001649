"""Correct: a DDP hook sends only a random part of each bucket, chosen alike on every rank by a
shared generator. What is not sent stays in a residual that differs by rank."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None


def random_part(state, bucket):
    flat = bucket.buffer()
    sizes = [p.numel() for p in bucket.parameters()]
    for p, piece in zip(bucket.parameters(), flat.split(sizes), strict=False):
        piece += state["residual"].get(p, 0)
    chosen = torch.randperm(len(flat), generator=state["generator"])[: len(flat) // 2].to(device)
    sent, rest = flat[chosen] / world, flat.index_fill(0, chosen, 0)
    state["residual"].update(zip(bucket.parameters(), rest.split(sizes), strict=False))

    def unpack(future):
        return flat.zero_().index_copy_(0, chosen, future.value()[0])

    return dist.all_reduce(sent, async_op=True).get_future().then(unpack)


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
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
model.register_comm_hook(
    {"residual": {}, "generator": torch.Generator().manual_seed(5)}, random_part
)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
