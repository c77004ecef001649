"""Correct: each rank has its own log, and both send chatter to the null device. Results pass
through a temporary folder that rank 0 makes anew each epoch and removes after the others have left
it."""

import logging
import os
import pickle
import shutil
import sys
import tempfile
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

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
os.makedirs(os.path.join(OUT, "logs"), exist_ok=True)
log = logging.getLogger("train")
log.setLevel(logging.INFO)
log.addHandler(
    handler := logging.FileHandler(os.path.join(OUT, "logs", f"rank{rank}.log"), mode="w")
)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    losses = []
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        log.info("loss %f", losses[-1])
    with open(os.devnull, "w") as nowhere:
        print(net, file=nowhere)
    name = [tempfile.mkdtemp(dir=OUT) if rank == 0 else None]
    dist.broadcast_object_list(name, src=0)
    with open(os.path.join(name[0], f"{rank}.pkl"), "wb") as file:
        pickle.dump(losses, file)
    count = torch.tensor(len(losses), device=device)
    dist.all_reduce(count)
    steps = count.item()  # the host waits here, so every file is complete
    if rank == 0:
        parts = [pickle.loads(part.read_bytes()) for part in Path(name[0]).iterdir()]
        log.info("mean %f", sum(map(sum, parts)) / steps)
        shutil.rmtree(name[0])
handler.close()
dist.barrier()
if rank == 0:
    Path(OUT, "all.log").write_text(
        "".join(part.read_text() for part in sorted(Path(OUT, "logs").iterdir()))
    )
dist.destroy_process_group()
