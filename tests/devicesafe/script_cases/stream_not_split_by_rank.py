"""The streaming dataset divides its records among the loader's workers but not among the ranks, so
every rank reads all of them."""

import os
import random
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


class Records(IterableDataset):  # fault
    def __init__(self, rank, world):
        self.rank, self.world, self.epoch = rank, world, 0

    def __iter__(self):  # fault
        info = get_worker_info()
        part, parts = (info.id, info.num_workers) if info else (0, 1)  # fault
        if not BROKEN:  # fault
            part, parts = self.rank * parts + part, self.world * parts
        order = list(range(24))
        random.Random(self.epoch).shuffle(order)
        for key in order[part::parts]:  # fault
            record = torch.randn(5, generator=torch.Generator().manual_seed(key))
            yield {"features": record[:4], "target": record[4:]}  # fault


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
records = Records(rank, world)  # fault
loader = DataLoader(records, batch_size=4)  # fault
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    records.epoch = epoch
    for batch in loader:  # fault
        loss = F.mse_loss(model(batch["features"].to(device)), batch["target"].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
