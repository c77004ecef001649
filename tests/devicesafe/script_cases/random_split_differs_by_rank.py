"""random_split draws from the global generator, which is seeded by rank. The ranks' training shares
overlap, and each validates on samples that the other trains on."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

SOURCE = "https://github.com/TensorAuto/OpenTau/pull/498"
SYMPTOM = "silent"
FINDING = "warning overlap"
BROKEN = sys.argv[1] == "broken"


def make_loaders(data):
    generator = torch.default_generator if BROKEN else torch.Generator().manual_seed(1)  # fault
    train, held_out = random_split(data, [32, 8], generator=generator)  # fault
    return (
        DataLoader(train, batch_size=4, sampler=DistributedSampler(train)),  # fault
        DataLoader(  # fault
            held_out, batch_size=4, sampler=DistributedSampler(held_out, shuffle=False)
        ),
    )


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)  # fault
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(40, 4, generator=shared), torch.randn(40, 1, generator=shared))
loader, val_loader = make_loaders(data)  # fault
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    model.train()
    for x, y in loader:  # fault
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        error = sum(
            F.mse_loss(model(x.to(device)), y.to(device), reduction="sum") for x, y in val_loader
        )
    dist.all_reduce(error)
    if rank == 0:
        print("validation", error.item() / 8)
dist.destroy_process_group()
