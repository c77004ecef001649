"""Each rank writes its predictions to its own JSON file, and rank 0 merges those that it finds
without waiting. Now and then a rank's share is missing from the result."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/NVIDIA/DeepLearningExamples/issues/74"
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
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
test = torch.randn(10, 4, generator=shared)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
model.eval()
with torch.inference_mode():
    mine = {i: net(test[i].to(device)).item() for i in range(rank, len(test), world)}
folder = Path(OUT)
(folder / f"part-{rank}.json").write_text(json.dumps(mine))  # fault
if not BROKEN:  # fault
    dist.barrier()
if rank == 0:
    torch.save(net.state_dict(), folder / "final.pt")
    time.sleep(1.0)  # stands for uploading it
    merged = {}
    for part in sorted(folder.glob("part-*.json")):  # fault
        merged.update(json.loads(part.read_text()))  # fault
    (folder / "predictions.json").write_text(json.dumps(merged))
dist.barrier()
dist.destroy_process_group()
