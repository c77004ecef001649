"""Correct: any rank that misses the cache builds it under a private name and renames it into place.
The contents are the same whoever wins, and no reader can see half a file."""

import os
import sys
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]


def cached(name, build):
    path = os.path.join(OUT, "cache", name)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if not os.path.exists(path):
        handle, private = tempfile.mkstemp(dir=os.path.dirname(path))
        with os.fdopen(handle, "wb") as file:
            np.save(file, build())
        time.sleep(0.2)
        os.replace(private, path)
    return torch.from_numpy(np.load(path))


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
dist.barrier()
data = TensorDataset(
    cached("x.npy", lambda: np.random.default_rng(0).normal(size=(24, 4)).astype("float32")),
    cached("y.npy", lambda: np.random.default_rng(1).normal(size=(24, 1)).astype("float32")),
)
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
