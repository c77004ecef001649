"""Each rank holds one expert and a copy of the router. A rank's router gradient covers only its own
expert and is never summed, so the copies drift apart."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/pytorch/torchtitan/pull/2416"
SYMPTOM = "silent"
FINDING = "warning unaveraged"
BROKEN = sys.argv[1] == "broken"


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        whole = part.clone()
        dist.all_reduce(whole)
        return whole

    @staticmethod
    def backward(ctx, grad):
        return grad


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
inputs, targets = torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared)
expert = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
router = nn.Linear(4, world).to(device)  # fault
for p in router.parameters():
    dist.broadcast(p.data, src=0)
optimizer = torch.optim.SGD([*expert.parameters(), *router.parameters()], lr=0.1)  # fault
for _ in range(2):
    for rows in torch.randperm(24, generator=shared).split(8):
        x, y = inputs[rows].to(device), targets[rows].to(device)
        share = router(x).softmax(1)[:, rank, None]  # fault
        loss = F.mse_loss(SumOverRanks.apply(share * expert(x)), y)
        optimizer.zero_grad()
        loss.backward()  # fault
        if not BROKEN:  # fault
            for p in router.parameters():
                dist.all_reduce(p.grad)
        optimizer.step()  # fault
dist.destroy_process_group()
