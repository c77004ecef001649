"""The feature loss puts its fixed network on its default GPU before the caller moves it. Every rank
keeps a context and cached memory on GPU 0."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/richzhang/PerceptualSimilarity/issues/44"
SYMPTOM = "silent"
FINDING = "warning foreign_gpu"
BROKEN = sys.argv[1] == "broken"


class FeatureLoss(nn.Module):
    def __init__(self, gpu=0):  # fault
        super().__init__()
        filters = torch.randn(16, 1, 3, 3, generator=torch.Generator().manual_seed(7))
        self.register_buffer("filters", filters.cuda(gpu))  # fault

    def forward(self, a, b):
        return F.l1_loss(F.conv2d(a, self.filters).relu(), F.conv2d(b, self.filters).relu())


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.rand(16, 1, 8, 8, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1))
model = DDP(net.to(device), device_ids=[local_rank])
criterion = (FeatureLoss() if BROKEN else FeatureLoss(local_rank)).to(device)  # fault
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for (images,) in loader:
        images = images.to(device)
        loss = criterion(model(images), images)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
