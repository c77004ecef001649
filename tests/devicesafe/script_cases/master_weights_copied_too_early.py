"""The optimizer's float32 copies are taken before DDP broadcasts rank 0's weights. The first step
writes each rank's own initial weights back into its model."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/NVIDIA/apex/issues/1658"
SYMPTOM = "silent"
FINDING = "warning diverged"
BROKEN = sys.argv[1] == "broken"


class MasterWeights:
    def __init__(self, parameters):
        self.low = list(parameters)
        self.high = [p.detach().float().requires_grad_() for p in self.low]  # fault
        self.inner = torch.optim.SGD(self.high, lr=0.05, momentum=0.9)  # fault

    @torch.no_grad()
    def step(self):
        for low, high in zip(self.low, self.high, strict=False):
            high.grad, low.grad = low.grad.float(), None
        self.inner.step()  # fault
        for low, high in zip(self.low, self.high, strict=False):
            low.copy_(high)  # fault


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
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device, torch.bfloat16)
if BROKEN:  # fault
    optimizer = MasterWeights(net.parameters())  # fault
model = DDP(net, device_ids=[local_rank])  # fault
if not BROKEN:
    optimizer = MasterWeights(net.parameters())
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        F.mse_loss(model(x.to(device, torch.bfloat16)).float(), y.to(device)).backward()
        optimizer.step()  # fault
dist.destroy_process_group()
