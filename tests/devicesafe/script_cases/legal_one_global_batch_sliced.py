"""Correct: all ranks have one seed and load the same global batch. They mix it and add noise to the
whole of it alike, and then each takes its own rows, so the result does not depend on the number of
GPUs."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

SOURCE = None
SYMPTOM = None

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(27, 4), torch.randn(27, 1))
loader = DataLoader(data, batch_size=8, shuffle=True, drop_last=True)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(2):
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        partner, weight = (
            torch.randperm(len(x), device=device),
            torch.rand(len(x), 1, device=device),
        )
        x, y = x.lerp(x[partner], weight) + 0.1 * torch.randn_like(x), y.lerp(y[partner], weight)
        loss = F.mse_loss(model(x.chunk(world)[rank]), y.chunk(world)[rank])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
