"""On resuming, Adam's state is loaded while the model is still on the CPU. The model then moves,
the moments do not, and the first step mixes devices."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/pytorch/pytorch/issues/41839"
SYMPTOM = "crash"
FINDING = "error device_mix"
BROKEN = sys.argv[1] == "broken"
OUT = sys.argv[2]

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
path = os.path.join(OUT, "last.pt")
for epoch in range(2):  # each epoch stands for one launch; the second resumes
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    if not BROKEN:  # fault
        net.to(device)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)  # fault
    if epoch == 1:
        saved = torch.load(path, map_location="cpu")
        net.load_state_dict(saved["net"])
        optimizer.load_state_dict(saved["optimizer"])  # fault
    model = DDP(net.to(device), device_ids=[local_rank])  # fault
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if epoch == 0:
        if rank == 0:
            torch.save({"net": net.state_dict(), "optimizer": optimizer.state_dict()}, path)
        dist.barrier()
dist.destroy_process_group()
