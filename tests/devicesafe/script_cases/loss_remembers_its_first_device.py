"""The loss notes its device when it is built, on the CPU, and makes its blurring kernel there on
every call. Moving the module does not change the note."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/meteofrance/mfai/pull/114"
SYMPTOM = "crash"
FINDING = "error device_mix"
BROKEN = sys.argv[1] == "broken"


class BlurredLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.tensor(0.5))
        self.device = self.weight.device  # fault

    def forward(self, prediction, target):
        where = self.device if BROKEN else prediction.device  # fault
        kernel = torch.full((1, 1, 3, 3), 1 / 9, device=where)  # fault
        return self.weight * F.conv2d(prediction - target, kernel).square().mean()  # fault


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(
    torch.rand(16, 2, 6, 6, generator=shared), torch.rand(16, 1, 6, 6, generator=shared)
)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler, pin_memory=True)
model = DDP(nn.Conv2d(2, 1, 3, padding=1).cuda(), device_ids=[local_rank])
criterion = BlurredLoss().to(device)  # fault
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = criterion(model(x.cuda(non_blocking=True)), y.cuda(non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
