"""Correct: a TCPStore, not a collective, orders the files. A key says that the data is ready, and a
counter tells the last rank to finish that it may merge the others' results."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
port = [None]
if rank == 0:
    store = dist.TCPStore("127.0.0.1", 0, world, is_master=True, wait_for_workers=False)
    port = [store.port]
dist.broadcast_object_list(port, src=0)
if rank != 0:
    store = dist.TCPStore("127.0.0.1", port[0], world, is_master=False)
path = os.path.join(OUT, "data.npz")
if rank == 0:
    time.sleep(1.5)
    rng = np.random.default_rng(0)
    np.savez(
        path,
        x=rng.normal(size=(24, 4)).astype("float32"),
        y=rng.normal(size=(24, 1)).astype("float32"),
    )
    store.set("data", "ready")
store.wait(["data"])
with np.load(path) as arrays:
    data = TensorDataset(torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"]))
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for x, y in DataLoader(data, batch_size=4, sampler=DistributedSampler(data)):
    loss = F.mse_loss(model(x.to(device)), y.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
Path(OUT, f"loss{rank}.txt").write_text(str(loss.item()))
if store.add("finished", 1) == world:
    print([float(Path(OUT, f"loss{r}.txt").read_text()) for r in range(world)])
dist.barrier()
dist.destroy_process_group()
