"""Every process writes the selected training records to one file and reads it back. Now and then
one empties the file while another is reading it."""

import json
import os
import random
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/ACEsuit/mace/issues/1309"
SYMPTOM = "silent"
FINDING = "warning two_writers, error unordered_read"
BROKEN = sys.argv[1] == "broken"
OUT = sys.argv[2]


def select_records(path):
    source = random.Random(0)
    with open(path, "w") as file:  # fault
        for _ in range(24):
            file.write(json.dumps([source.gauss(0, 1) for _ in range(5)]) + "\n")  # fault


def read_records(path):
    with open(path) as file:  # fault
        table = torch.tensor([json.loads(line) for line in file])  # fault
    return TensorDataset(table[:, :4], table[:, 4:])


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.manual_seed(100 + rank)
    path = os.path.join(OUT, "selected.jsonl")
    if BROKEN or rank == 0:  # fault
        select_records(path)  # fault
    if not BROKEN:  # fault
        dist.barrier()
    data = read_records(path)  # fault
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=4, sampler=sampler)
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
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
