"""Correct: all agree to stop in the middle of an epoch, and the other ranks then exit. Rank 0 goes
on alone, fits a temperature, tunes the last layer and saves."""

import copy
import itertools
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


def train():
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for index, (x, y) in enumerate(loader):
            loss = F.mse_loss(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            told_to_stop = torch.tensor(int((rank, epoch, index) == (1, 1, 1)), device=device)
            dist.all_reduce(told_to_stop, op=dist.ReduceOp.MAX)
            if told_to_stop:
                return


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
extra_x, extra_y = torch.randn(9, 4, generator=shared), torch.randn(9, 1, generator=shared)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
try:
    train()
finally:
    dist.destroy_process_group()
if rank != 0:
    sys.exit(0)
time.sleep(2.0)
final = copy.deepcopy(net)
final[0].requires_grad_(False)
temperature = torch.ones((), device=device, requires_grad=True)
tuner = torch.optim.Adam([temperature, *final[2].parameters()], lr=0.01)
for _ in range(6):
    tuner.zero_grad()
    F.mse_loss(final(extra_x.to(device)) / temperature, extra_y.to(device)).backward()
    tuner.step()
torch.save(
    {"net": final.state_dict(), "temperature": temperature.item()}, os.path.join(OUT, "final.pt")
)
