"""Correct: each client takes as many local steps as its own data gives, without sharing gradients.
After each round the weights are averaged by the size of the data."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]


def local_round(net, loader, device):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    for _ in range(2):
        for x, y in loader:
            loss = F.mse_loss(net(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@torch.no_grad()
def average(net, share):
    for p in net.parameters():
        weighted = p * share
        dist.all_reduce(weighted)
        p.copy_(weighted)


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    torch.manual_seed(100 + rank)
    size = 12 + 8 * rank
    loader = DataLoader(
        TensorDataset(torch.randn(size, 4) + rank, torch.randn(size, 1)), batch_size=4, shuffle=True
    )
    total = torch.tensor(size, device=device)
    dist.all_reduce(total)
    for _ in range(3):
        local_round(net, loader, device)
        average(net, size / total.item())
    if rank == 0:
        torch.save(net.state_dict(), os.path.join(OUT, "global.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
