"""Correct: only rank 0 keeps a moving average. It loads the average into the live model to validate
and save, and puts the trained weights back while the other rank already waits in the next step."""

import contextlib
import copy
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]


@contextlib.contextmanager
def swapped_in(weights):
    trained = copy.deepcopy(net.state_dict())
    net.load_state_dict(weights)
    net.eval()
    try:
        yield
    finally:
        net.load_state_dict(trained)
        net.train()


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
val_x, val_y = torch.randn(7, 4, generator=shared), torch.randn(7, 1, generator=shared)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
average = copy.deepcopy(net.state_dict()) if rank == 0 else None
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            for name, value in net.state_dict().items():
                average[name].lerp_(value, 0.1)
    if rank == 0:
        with swapped_in(average), torch.no_grad():
            print("validation", F.mse_loss(net(val_x.to(device)), val_y.to(device)).item())
            torch.save(net.state_dict(), os.path.join(OUT, "average.pt"))
            time.sleep(1.0)
dist.destroy_process_group()
