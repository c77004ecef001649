"""The loader relies on shuffle=True to give the ranks different batches, but all are seeded alike.
Every GPU works on the same batch at every step."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/Shark-NLP/DiffuSeq/issues/37"
SYMPTOM = "silent"
FINDING = "warning overlap"
BROKEN = sys.argv[1] == "broken"


def batches(data):
    sampler = None if BROKEN else DistributedSampler(data)  # fault
    loader = DataLoader(data, batch_size=4, sampler=sampler, shuffle=sampler is None)  # fault
    epoch = 0
    while True:
        if sampler is not None:
            sampler.set_epoch(epoch)
        yield from loader  # fault
        epoch += 1


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    torch.manual_seed(102)  # fault
    data = TensorDataset(torch.randn(24, 4), torch.randn(24, 1))
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    model = DDP(net.to(device), device_ids=[local_rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    stream = batches(data)  # fault
    for _ in range(12):
        x, y = next(stream)  # fault
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
