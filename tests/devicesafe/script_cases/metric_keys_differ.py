"""Validation keeps one entry for each class that the rank has met and reduces them one by one. Rank
1 never meets the rare class, so it makes one call fewer."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/Lightning-AI/pytorch-lightning/issues/19106"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"

CLASSES = ["cat", "dog", "lynx"]


@torch.no_grad()
def validate(net, x, y):
    hits = net(x).argmax(1) == y
    present = y.unique().tolist() if BROKEN else range(len(CLASSES))  # fault
    metrics = {
        CLASSES[c]: torch.stack([hits[y == c].sum(), (y == c).sum()]) for c in present
    }  # fault
    for name in sorted(metrics):  # fault
        dist.all_reduce(metrics[name])  # fault
    return {name: (pair[0] / pair[1]).item() for name, pair in metrics.items()}


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(100 + rank)
    shared = torch.Generator().manual_seed(0)
    data = TensorDataset(
        torch.randn(24, 4, generator=shared), torch.randint(3, (24,), generator=shared)
    )
    val_x, val_y = torch.randn(8, 4, generator=shared), torch.tensor([0, 0, 1, 1, 2, 0, 1, 1])
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=4, sampler=sampler)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    model = DDP(net.to(device), device_ids=[local_rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in loader:
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        recall = validate(  # fault
            net, val_x[rank::world].to(device), val_y[rank::world].to(device)
        )
        if rank == 0:
            print(epoch, recall)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
