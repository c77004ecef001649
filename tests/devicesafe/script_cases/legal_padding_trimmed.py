"""Correct: the validation sampler repeats a sample to even out the ranks. The gathered errors are
put back in the dataset's order and cut to its length."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None


@torch.no_grad()
def validate(net, loader, device):
    errors = torch.cat([(net(x.to(device)) - y.to(device)).square().flatten() for x, y in loader])
    parts = [torch.empty_like(errors) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, errors)
    return torch.stack(parts, 1).flatten()[: len(loader.dataset)].mean().item()


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
held_out = TensorDataset(torch.randn(11, 4, generator=shared), torch.randn(11, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
val_loader = DataLoader(held_out, batch_size=4, sampler=DistributedSampler(held_out, shuffle=False))
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    model.train()
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    error = validate(model, val_loader, device)
    if rank == 0:
        print(epoch, error)
dist.destroy_process_group()
