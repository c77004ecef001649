"""Correct: the hidden units of an MLP are split between the ranks. They must see the same batch and
the same dropout mask on the replicated part, whose gradients are equal without averaging."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad)
        return grad


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class SplitMLP(nn.Module):
    def __init__(self, width, hidden, rank, world):
        super().__init__()
        self.up = nn.Parameter((torch.randn(hidden, width) / 3).chunk(world)[rank].clone())
        self.down = nn.Parameter(
            (torch.randn(width, hidden) / 4).chunk(world, 1)[rank].contiguous()
        )

    def forward(self, x):
        return x + Leave.apply(F.linear(F.gelu(F.linear(Enter.apply(x), self.up)), self.down))


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(3)
data = TensorDataset(torch.randn(24, 4), torch.randn(24, 1))
loader = DataLoader(data, batch_size=8, shuffle=True)
model = nn.Sequential(
    nn.Linear(4, 8), SplitMLP(8, 16, rank, world), nn.Dropout(0.1), nn.Linear(8, 1)
).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(2):
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
torch.save(model.state_dict(), os.path.join(OUT, f"shard{rank}.pt"))
dist.destroy_process_group()
