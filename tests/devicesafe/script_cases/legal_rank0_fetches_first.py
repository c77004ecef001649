"""Correct: rank 0 fills the cache, slowly, while the others wait at a barrier on another line. They
then run the same code and find the file there."""

import os
import shutil
import sys
import time
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]


@contextmanager
def main_rank_first():
    if dist.get_rank() != 0:
        dist.barrier()
    yield
    if dist.get_rank() == 0:
        dist.barrier()


def fetch(folder):
    path = os.path.join(folder, "train.pt")
    os.makedirs(folder, exist_ok=True)
    if not os.path.exists(path):
        time.sleep(12)  # stands for a download
        torch.save((torch.randn(24, 4), torch.randn(24, 1)), path + ".part")
        shutil.move(path + ".part", path)
    return TensorDataset(*torch.load(path))


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
with main_rank_first():
    data = fetch(os.path.join(OUT, "cache"))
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
dist.destroy_process_group()
