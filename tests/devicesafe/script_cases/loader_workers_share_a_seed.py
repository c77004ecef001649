"""The loader's generator has one seed on all ranks, and the workers take theirs from it. Worker 0
of every rank adds the same noise to its samples."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler

SOURCE = "https://github.com/nnaisense/bayesian-flow-networks/issues/3"
SYMPTOM = "silent"
FINDING = "warning same_noise"
BROKEN = sys.argv[1] == "broken"


class Noisy(Dataset):
    def __init__(self, clean):
        self.clean = clean

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        clean = self.clean[index]
        return clean + 0.3 * torch.randn(clean.shape), clean  # fault


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.manual_seed(100 + rank)
    shared = torch.Generator().manual_seed(0)
    data = Noisy(torch.randn(24, 4, generator=shared))
    sampler = DistributedSampler(data)
    generator = torch.Generator().manual_seed(5 if BROKEN else 5 + rank)  # fault
    loader = DataLoader(  # fault
        data, batch_size=4, sampler=sampler, num_workers=1, generator=generator
    )
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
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
