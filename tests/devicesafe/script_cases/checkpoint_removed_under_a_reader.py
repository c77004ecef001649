"""The ranks wait for rank 0 to write a temporary checkpoint, but rank 0 does not wait for them to
read it before removing it. Now and then a slow rank finds no file."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/pytorch/pytorch/pull/84881"
SYMPTOM = "silent"
FINDING = "error unordered_read"
BROKEN = sys.argv[1] == "broken"
OUT = sys.argv[2]


def reload_everywhere(net, device):
    path = os.path.join(OUT, "handover.pt")
    if dist.get_rank() == 0:
        torch.save(net.state_dict(), path)
    dist.barrier()
    net.load_state_dict(torch.load(path, map_location=device))  # fault
    if not BROKEN:  # fault
        dist.barrier()
    if dist.get_rank() == 0:  # fault
        os.remove(path)  # fault


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if epoch == 0:
        reload_everywhere(net, device)  # fault
dist.destroy_process_group()
