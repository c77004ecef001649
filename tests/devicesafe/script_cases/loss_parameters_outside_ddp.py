"""The loss has learned class centres, which the optimizer updates but DDP does not know. Each rank
starts from and learns different centres."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/facebookresearch/ClassyVision/pull/394"
SYMPTOM = "silent"
FINDING = "warning outside_ddp"
BROKEN = sys.argv[1] == "broken"


class CosineLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 8))  # fault

    def forward(self, features, labels):
        return F.cross_entropy(8 * F.normalize(features) @ F.normalize(self.centres).T, labels)


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(
    torch.randn(24, 4, generator=shared), torch.randint(3, (24,), generator=shared)
)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
model = DDP(nn.Linear(4, 8).to(device), device_ids=[local_rank])
criterion = CosineLoss().to(device)  # fault
if not BROKEN:  # fault
    criterion = DDP(criterion, device_ids=[local_rank])
optimizer = torch.optim.SGD([*model.parameters(), *criterion.parameters()], lr=0.05)  # fault
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = criterion(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
