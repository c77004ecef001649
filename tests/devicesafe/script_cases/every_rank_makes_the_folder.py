"""Every rank looks whether the samples' folder exists and makes it if not. Now and then both find
it missing, and the slower one dies of FileExistsError."""

import os
import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/albertfgu/diffwave-sashimi/issues/8"
SYMPTOM = "silent"
FINDING = "two_writers"
BROKEN = sys.argv[1] == "broken"
OUT = sys.argv[2]


def folder_for(epoch):
    folder = os.path.join(OUT, f"samples_{epoch}")
    if BROKEN:
        if not os.path.isdir(folder):  # fault
            os.makedirs(folder)  # fault
    else:
        os.makedirs(folder, exist_ok=True)
    return folder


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
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        samples = net(torch.randn(2, 4, device=device)).cpu().numpy()
    np.savetxt(os.path.join(folder_for(epoch), f"rank{rank}.txt"), samples)  # fault
dist.destroy_process_group()
