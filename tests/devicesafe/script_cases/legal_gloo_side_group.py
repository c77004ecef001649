"""Correct: the ranks' streams differ in length. A CPU flag, reduced over a gloo group beside NCCL,
ends the epoch for all as soon as one runs dry."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

SOURCE = "https://github.com/rwth-i6/returnn/pull/1351"
SYMPTOM = None

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
side = dist.new_group(backend="gloo")
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
batches = [
    (torch.randn(4, 4, generator=shared), torch.randn(4, 1, generator=shared)) for _ in range(7)
]
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(2):
    order = torch.randperm(len(batches), generator=shared).tolist()
    stream = (batches[index] for index in order[rank::world])
    while True:
        batch = next(stream, None)
        has_data = torch.tensor([int(batch is not None)])
        dist.all_reduce(has_data, op=dist.ReduceOp.MIN, group=side)
        if not has_data.item():
            break
        loss = F.mse_loss(model(batch[0].to(device)), batch[1].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
