"""Every tensor is placed by name, so training works without set_device. all_gather_object uses the
current device, which is GPU 0 on both ranks, and gets stuck."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/pytorch/pytorch/issues/68973"
SYMPTOM = "hang"
FINDING = "error shared_gpu"
BROKEN = sys.argv[1] == "broken"


def setup():
    local_rank = int(os.environ["LOCAL_RANK"])
    if not BROKEN:  # fault
        torch.cuda.set_device(local_rank)  # fault
    dist.init_process_group("nccl")  # fault
    return torch.device("cuda", local_rank)  # fault


def main():
    device = setup()  # fault
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(100 + rank)
    shared = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
    queries = torch.randn(6, 4, generator=shared)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=4, sampler=sampler)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    model = DDP(net.to(device), device_ids=[device.index])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in loader:
            loss = F.mse_loss(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    with torch.no_grad():
        answers = {i: net(queries[i].to(device)).item() for i in range(rank, len(queries), world)}
    everyone = [None] * world
    dist.all_gather_object(everyone, answers)  # fault
    if rank == 0:
        print(everyone)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
