"""Each rank names itself as the destination of dist.reduce. The call returns, and the next kernel
that needs its result never runs."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/pytorch/pytorch/issues/39706"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"


class Trainer:
    def __init__(self, model, optimizer, main_rank):
        self.model, self.optimizer, self.main_rank = model, optimizer, main_rank

    def run_epoch(self, loader):
        total = torch.zeros(1, device=device)
        for x, y in loader:
            loss = F.l1_loss(self.model(x.to(device)), y.to(device))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            total += loss.detach()
        dist.reduce(total, dst=self.main_rank)  # fault
        if rank == self.main_rank:
            print("loss", total.item() / world / len(loader))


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
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
trainer = Trainer(model, optimizer, main_rank=rank if BROKEN else 0)  # fault
for epoch in range(2):
    sampler.set_epoch(epoch)
    trainer.run_epoch(loader)
dist.destroy_process_group()
