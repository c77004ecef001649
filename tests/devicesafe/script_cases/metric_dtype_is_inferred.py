"""Adding a NumPy boolean turns a meter's sum into a float64, on the ranks that have anything to
add. torch.tensor then picks another dtype there, and the all_reduce does not match."""

import os
import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/modelscope/ms-swift/pull/9551"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, value):
        self.total += value  # fault
        self.count += 1

    def mean(self):
        pair = torch.tensor(  # fault
            [self.total, self.count], dtype=None if BROKEN else torch.float64, device=device
        )
        dist.all_reduce(pair)  # fault
        return (pair[0] / pair[1].clamp(min=1)).item()


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
questions = torch.randn(6, 3, 4, generator=shared)
answers = {0: np.array([True, False, True]), 4: np.array([False, False, True])}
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
exact = Meter()
model.eval()
with torch.no_grad():
    for index in range(rank, len(questions), world):
        guess = (net(questions[index].to(device)) > 0).flatten().cpu().numpy()
        if index in answers:
            exact.add(np.all(guess == answers[index]))  # fault
print("exact match", exact.mean())  # fault
dist.destroy_process_group()
