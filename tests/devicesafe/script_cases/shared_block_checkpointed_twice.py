"""One block runs twice, each time under reentrant checkpointing. Its gradients arrive in two inner
backward passes, and DDP raises 'Expected to mark a variable ready only once'."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/lucidrains/DALLE2-pytorch/issues/225"
SYMPTOM = "crash"
FINDING = "error exception"
BROKEN = sys.argv[1] == "broken"


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 8), nn.Linear(8, 1)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.GELU())  # fault

    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):  # fault
            x = x + checkpoint(self.block, x, use_reentrant=BROKEN)  # fault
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
model = DDP(Looped().to(device), device_ids=[local_rank])  # fault
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()  # fault
        optimizer.step()
dist.destroy_process_group()
