"""Correct: one generator has the same seed everywhere on purpose, so that the ranks drop the same
blocks and their SyncBatchNorm calls match. Dropout uses each rank's own seed."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None


class Stack(nn.Module):
    def __init__(self, coin):
        super().__init__()
        self.coin = coin
        self.stem, self.head = nn.Linear(4, 8), nn.Linear(8, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.SyncBatchNorm(8), nn.ReLU(), nn.Dropout(0.2))
            for _ in range(3)
        )

    def forward(self, x):
        x = self.stem(x)
        keep = (torch.rand(len(self.blocks), generator=self.coin) > 0.3).tolist()
        for block, kept in zip(self.blocks, keep, strict=False):
            if kept:
                x = x + block(x)
        return self.head(x)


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
net = Stack(torch.Generator().manual_seed(11))
model = DDP(net.to(device), device_ids=[local_rank], find_unused_parameters=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
