"""A streaming dataset divides its records among the loader's workers but not among the ranks, so
every rank trains on the same records."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

SOURCE = "https://github.com/huggingface/datasets/issues/5360"
SYMPTOM = "silent"
FINDING = "warning overlap"
BROKEN = sys.argv[1] == "broken"

local_rank = int(os.environ["LOCAL_RANK"])
CUDA = torch.cuda.is_available()
if CUDA:
    torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank) if CUDA else torch.device("cpu")
dist.init_process_group("nccl" if CUDA else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
features, values = torch.randn(32, 4), torch.randn(32, 1)


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        if BROKEN:
            first, stride = worker.id, worker.num_workers  # fault
        else:
            first, stride = rank * worker.num_workers + worker.id, world * worker.num_workers
        for i in range(first, len(features), stride):
            yield features[i], values[i]


net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank] if CUDA else None)
loader = DataLoader(Stream(), batch_size=8 // world, num_workers=2)  # fault
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(
    "RESULT",
    rank,
    "weights",
    round(sum(p.detach().abs().sum().item() for p in net.parameters()), 5),
)
dist.destroy_process_group()
