"""A GPU index left over from debugging puts both ranks on one card. NCCL refuses with 'Duplicate
GPU detected' when DDP is built."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/Peterande/D-FINE/issues/289"
SYMPTOM = "crash"
FINDING = "error shared_gpu"
BROKEN = sys.argv[1] == "broken"

gpu = 0 if BROKEN else int(os.environ["LOCAL_RANK"])  # fault
torch.cuda.set_device(gpu)  # fault
device = torch.device("cuda", gpu)  # fault
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[gpu])  # fault
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
