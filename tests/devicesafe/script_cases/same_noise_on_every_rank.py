"""Every rank is seeded alike, so all draw the same noise and time steps for their different
samples. The global batch is less varied than it should be."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/Robbyant/lingbot-vla-v2/issues/41"
SYMPTOM = "silent"
FINDING = "warning same_noise"
BROKEN = sys.argv[1] == "broken"

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(42 if BROKEN else 42 + rank)  # fault
data = TensorDataset(torch.randn(24, 4, generator=torch.Generator().manual_seed(0)))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        x = x.to(device)
        noise = torch.randn_like(x)  # fault
        t = torch.rand(len(x), 1, device=device)  # fault
        loss = F.mse_loss(model(torch.cat([t * noise + (1 - t) * x, t], 1)), noise - x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
