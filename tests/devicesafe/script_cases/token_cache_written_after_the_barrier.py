"""The barrier stands before rank 0 writes the NumPy cache, not after it. The other rank is usually
slow enough, and now and then meets the end of half a file."""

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

SOURCE = "https://github.com/john-hewitt/backpacks-flash-attn/issues/4"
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
cache = Path(OUT) / "tokens.npy"
if BROKEN:  # fault
    dist.barrier()  # fault
if rank == 0:
    np.save(cache, np.random.default_rng(0).integers(20, size=(24, 6), dtype=np.uint16))  # fault
if not BROKEN:  # fault
    dist.barrier()
time.sleep(1.0)  # stands for loading the tokenizer
tokens = np.load(cache, mmap_mode="r")  # fault
model = DDP(
    nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20)).to(device), device_ids=[local_rank]
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for epoch in range(2):
    for rows in np.random.default_rng(epoch).permutation(24)[rank::world].reshape(-1, 4):
        batch = torch.from_numpy(np.array(tokens[rows], dtype=np.int64)).to(device)
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
