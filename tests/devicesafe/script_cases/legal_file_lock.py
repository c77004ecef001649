"""Correct: whichever rank gets the lock first builds the cache. Later both update one results file,
under the same lock."""

import fcntl
import json
import os
import sys
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]


@contextmanager
def locked():
    with open(os.path.join(OUT, "lock"), "w") as handle:
        fcntl.flock(handle, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(handle, fcntl.LOCK_UN)


def record(key, value):
    path, results = os.path.join(OUT, "results.json"), {}
    with locked():
        if os.path.exists(path):
            with open(path) as file:
                results = json.load(file)
        with open(path, "w") as file:
            json.dump(results | {key: value}, file)


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.manual_seed(100 + rank)
    shared = torch.Generator().manual_seed(0)
    cache = os.path.join(OUT, "cache.pt")
    with locked():
        if not os.path.exists(cache):
            torch.save(
                (torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared)), cache
            )
        data = TensorDataset(*torch.load(cache))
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
        record(f"epoch{epoch}/rank{rank}", loss.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
