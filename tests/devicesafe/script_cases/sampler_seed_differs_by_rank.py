"""The sampler gets the rank's own seed, so the ranks slice different permutations. Some samples are
seen twice in an epoch and others not at all."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler

SOURCE = "https://github.com/mlcommons/training/pull/625"
SYMPTOM = "silent"
FINDING = "warning overlap"
BROKEN = sys.argv[1] == "broken"


class Volumes(Dataset):
    def __init__(self, count):
        source = torch.Generator().manual_seed(0)
        self.images = torch.randn(count, 1, 4, 4, generator=source)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], (self.images[index] > 0).float()


def make_loader(seed):
    data = Volumes(32)
    sampler = DistributedSampler(data, seed=seed, drop_last=True)  # fault
    return DataLoader(data, batch_size=4, sampler=sampler)  # fault


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    run_seed = 7
    worker_seed = run_seed + 1000 * rank  # fault
    torch.manual_seed(worker_seed)
    loader = make_loader(worker_seed if BROKEN else run_seed)  # fault
    net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))
    model = DDP(net.to(device), device_ids=[local_rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for image, mask in loader:  # fault
            loss = F.binary_cross_entropy_with_logits(model(image.to(device)), mask.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
