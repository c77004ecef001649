"""A module keeps a constant table as a plain attribute, so .to(device) leaves it on the CPU and the
first forward pass mixes devices."""

import math
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/pytorch/audio/pull/457"
SYMPTOM = "crash"
FINDING = "error device_mix"
BROKEN = sys.argv[1] == "broken"


class PhaseShift(nn.Module):
    def __init__(self, bins):
        super().__init__()
        advance = torch.linspace(0, math.pi, bins)[:, None]  # fault
        if BROKEN:
            self.advance = advance  # fault
        else:
            self.register_buffer("advance", advance)

    def forward(self, spectrum):
        return torch.cos(spectrum + self.advance)  # fault


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.manual_seed(100 + rank)
    shared = torch.Generator().manual_seed(0)
    data = TensorDataset(
        torch.randn(24, 5, 3, generator=shared), torch.randn(24, 1, generator=shared)
    )
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=4, sampler=sampler)
    net = nn.Sequential(PhaseShift(5), nn.Flatten(), nn.Linear(15, 1))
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
