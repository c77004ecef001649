"""Correct: one thread moves batches to the GPU, and another sums the losses over its own gloo
group. On rank 1 that thread lags, so the two groups' calls interleave differently on each rank."""

import os
import queue
import threading
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None


def prefetch(ready):
    torch.cuda.set_device(local_rank)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in loader:
            ready.put((x.cuda(), y.cuda()))
    ready.put(None)


def report(losses):
    for value in iter(losses.get, None):
        time.sleep(0.3 * rank)
        total = torch.tensor([value])
        dist.all_reduce(total, group=side)
        if rank == 0:
            print("loss", total.item() / world)


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
side = dist.new_group(backend="gloo")
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
ready, losses = queue.Queue(maxsize=2), queue.Queue()
threads = [
    threading.Thread(target=prefetch, args=(ready,)),
    threading.Thread(target=report, args=(losses,)),
]
for thread in threads:
    thread.start()
while (batch := ready.get()) is not None:
    loss = F.mse_loss(model(batch[0]), batch[1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.put(loss.item())
losses.put(None)
for thread in threads:
    thread.join()
dist.barrier()
dist.destroy_process_group()
