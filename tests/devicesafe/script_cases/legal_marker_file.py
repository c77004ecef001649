"""Correct: preparing the data could outlast NCCL's timeout, so there is no barrier. Rank 0 closes
the data file and then makes a marker, for which the others poll."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
table, marker = Path(OUT, "table.json"), Path(OUT, "table.done")
if rank == 0:
    time.sleep(1)
    table.write_text(json.dumps(torch.randn(24, 5).tolist()))
    marker.touch()
else:
    while not marker.exists():
        time.sleep(0.1)
rows = torch.tensor(json.loads(table.read_text()))
data = TensorDataset(rows[:, :4], rows[:, 4:])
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
