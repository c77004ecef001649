"""Correct: each rank trains its own member of an ensemble on all the data, from its own seed. Only
the predictions are averaged."""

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

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
test_x = torch.randn(7, 4, generator=shared).to(device)
loader = DataLoader(data, batch_size=4, shuffle=True)
member = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
optimizer = torch.optim.Adam(member.parameters(), lr=0.01)
for epoch in range(2):
    for x, y in loader:
        loss = F.mse_loss(member(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        prediction = member(test_x)
    dist.all_reduce(prediction)
    if rank == 0:
        print(epoch, (prediction / world).flatten().tolist())
torch.save(member.state_dict(), os.path.join(OUT, f"member{rank}.pt"))
dist.destroy_process_group()
