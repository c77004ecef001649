"""Between epochs the wrapped model goes to the CPU and back, to make room for an index. That loses
DDP's hooks, and from then on gradients are not averaged."""

import gc
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/pytorch/pytorch/issues/104336"
SYMPTOM = "silent"
FINDING = "warning diverged"
BROKEN = sys.argv[1] == "broken"


def rebuild_index():
    keys = data.tensors[0].to(device)
    return (keys @ keys.T).topk(2).indices.cpu()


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
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))  # fault
        loss.backward()  # fault
        optimizer.step()  # fault
        optimizer.zero_grad()
    del loss
    if not BROKEN:  # fault
        del model
        gc.collect()
    net.cpu()  # fault
    neighbours = rebuild_index()
    net.to(device)  # fault
    if not BROKEN:  # fault
        model = DDP(net, device_ids=[local_rank])
dist.destroy_process_group()
