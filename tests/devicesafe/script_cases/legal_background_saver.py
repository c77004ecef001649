"""Correct: a thread of rank 0 writes each checkpoint under a temporary name, renames it and removes
the one before. Rank 0 waits for the thread before the barrier after which all read the last one."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]


def write(state, epoch):
    partial = Path(OUT, "checkpoint.partial")
    torch.save(state, partial)
    partial.rename(Path(OUT, f"epoch{epoch}.pt"))
    Path(OUT, f"epoch{epoch - 1}.pt").unlink(missing_ok=True)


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
with ThreadPoolExecutor(max_workers=1) as saver:
    jobs = []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for x, y in loader:
            loss = F.mse_loss(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0:
            jobs.append(
                saver.submit(
                    write, {k: v.to("cpu", copy=True) for k, v in net.state_dict().items()}, epoch
                )
            )
    for job in jobs:
        job.result()
dist.barrier()
net.load_state_dict(torch.load(Path(OUT, "epoch2.pt")))
dist.destroy_process_group()
