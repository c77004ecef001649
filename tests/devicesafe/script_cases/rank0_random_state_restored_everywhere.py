"""The checkpoint holds only rank 0's random state, and every rank restores it. After resuming, all
ranks draw the same input noise and dropout masks."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/radixark/miles/pull/3187"
SYMPTOM = "silent"
FINDING = "warning same_noise"
BROKEN = sys.argv[1] == "broken"
OUT = sys.argv[2]


def train(epoch):
    sampler.set_epoch(epoch)
    for x, y in loader:
        x = x.to(device)
        x = x + torch.empty_like(x).normal_(std=0.1)  # fault
        loss = F.mse_loss(model(x), y.to(device))  # fault
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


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
net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, 1))  # fault
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
train(0)
owner = 0 if BROKEN else rank  # fault
path = os.path.join(OUT, f"random_{owner}.pt")  # fault
if rank == owner:
    torch.save({"cpu": torch.get_rng_state(), "cuda": torch.cuda.get_rng_state()}, path)  # fault
dist.barrier()
saved = torch.load(path)  # fault
torch.set_rng_state(saved["cpu"])  # fault
torch.cuda.set_rng_state(saved["cuda"])  # fault
train(1)
train(2)
dist.destroy_process_group()
