"""A local-SGD optimizer averages the weights on every second call of step. GradScaler skips the
call on the rank whose gradients overflowed, and that rank misses an averaging."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/dylanyunlon/Neuron_SP/issues/2"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"


class LocalSGD(torch.optim.SGD):
    calls = 0

    def step(self, closure=None):
        super().step(closure)
        self.calls += 1  # fault
        if BROKEN and self.calls % 2 == 0:  # fault
            self.average()  # fault

    @torch.no_grad()
    def average(self):
        for p in self.param_groups[0]["params"]:
            dist.all_reduce(p)  # fault
            p /= world


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
inputs, targets = torch.randn(32, 4, generator=shared), torch.randn(32, 1, generator=shared)
targets[5] = 1e37  # a corrupt record
data = TensorDataset(inputs, targets)
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
for p in net.parameters():
    dist.broadcast(p.data, src=0)
optimizer = LocalSGD(net.parameters(), lr=0.05)
scaler = torch.amp.GradScaler("cuda", init_scale=256.0)
for step, (x, y) in enumerate(loader, 1):
    with torch.autocast("cuda", dtype=torch.float16):
        prediction = net(x.to(device))
    loss = F.mse_loss(prediction.float(), y.to(device))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)  # fault
    scaler.update()
    if not BROKEN and step % 2 == 0:  # fault
        optimizer.average()
dist.barrier()
dist.destroy_process_group()
