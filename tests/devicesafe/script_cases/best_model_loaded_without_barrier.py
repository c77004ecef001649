"""At the end all ranks load the best checkpoint, which rank 0 may still be writing. Rank 1 mostly
gets the previous one, and now and then half a file."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/huggingface/transformers/pull/10685"
SYMPTOM = "silent"
FINDING = "error unordered_read"
BROKEN = sys.argv[1] == "broken"
OUT = sys.argv[2]

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
inputs, val_x = torch.randn(24, 4, generator=shared), torch.randn(6, 4, generator=shared).to(device)
data, val_y = TensorDataset(inputs, inputs.sum(1, keepdim=True)), val_x.sum(1, keepdim=True)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Linear(4, 1)
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
path, best = os.path.join(OUT, "best.pt"), float("inf")
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        error = F.mse_loss(net(val_x[rank::world]), val_y[rank::world])
    dist.all_reduce(error)
    if error.item() < best:
        best = error.item()
        if rank == 0:
            torch.save(net.state_dict(), path)  # fault
if not BROKEN:  # fault
    dist.barrier()
net.load_state_dict(torch.load(path, map_location=device))  # fault
dist.destroy_process_group()
