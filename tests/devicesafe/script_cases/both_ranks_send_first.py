"""The ranks swap their banks of negatives, and each sends before it receives. Neither send can
end."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/NVIDIA/nccl/issues/479"
SYMPTOM = "hang"
FINDING = "error deadlock"
BROKEN = sys.argv[1] == "broken"


def swap(bank):
    rank, world = dist.get_rank(), dist.get_world_size()
    incoming = torch.empty_like(bank)
    if BROKEN or rank % 2 == 0:  # fault
        dist.send(bank, (rank + 1) % world)  # fault
        dist.recv(incoming, (rank - 1) % world)  # fault
    else:
        dist.recv(incoming, (rank - 1) % world)
        dist.send(bank, (rank + 1) % world)
    return incoming


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Linear(4, 128)
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
bank = F.normalize(torch.randn(16384, 128, device=device))
for epoch in range(2):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        loss = (F.normalize(model(x.to(device))) @ bank.T).logsumexp(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    bank = swap(bank)  # fault
dist.destroy_process_group()
