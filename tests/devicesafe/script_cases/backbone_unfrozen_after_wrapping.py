"""The backbone is frozen when DDP is built and thawed after the first epoch. DDP has no hooks on
it, so each rank trains its own backbone."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/Lightning-AI/pytorch-lightning/issues/20340"
SYMPTOM = "silent"
FINDING = "error outside_ddp"
BROKEN = sys.argv[1] == "broken"


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.Tanh())  # fault
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.backbone(x))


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
net = Regressor().to(device)
net.backbone.requires_grad_(False)  # fault
model = DDP(net, device_ids=[local_rank])  # fault
optimizer = torch.optim.SGD(net.head.parameters(), lr=0.05)
for epoch in range(3):
    if epoch == 1:
        net.backbone.requires_grad_(True)  # fault
        optimizer.add_param_group({"params": net.backbone.parameters(), "lr": 0.01})  # fault
        if not BROKEN:  # fault
            model = DDP(net, device_ids=[local_rank])
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
