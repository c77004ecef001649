"""The trainer's save method ends in a barrier and is called on rank 0 only. It pairs with the other
rank's closing barrier, and rank 0's own closing barrier has no partner."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/alan-turing-institute/autocast/pull/386"
SYMPTOM = "hang"
FINDING = "error deadlock"
BROKEN = sys.argv[1] == "broken"
OUT = sys.argv[2]


class Trainer:
    def __init__(self, net, device):
        self.device = device
        self.model = DDP(net.to(device), device_ids=[device.index])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.is_main = dist.get_rank() == 0

    def fit(self, loader, epochs):
        for epoch in range(epochs):
            loader.sampler.set_epoch(epoch)
            for x, y in loader:
                self.optimizer.zero_grad()
                F.mse_loss(self.model(x.to(self.device)), y.to(self.device)).backward()
                self.optimizer.step()

    def save(self, path):
        if self.is_main:
            torch.save(self.model.module.state_dict(), path)
        dist.barrier()  # fault


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.manual_seed(100 + rank)
    shared = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
    trainer = Trainer(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), device)
    trainer.fit(DataLoader(data, batch_size=4, sampler=DistributedSampler(data)), epochs=2)
    if trainer.is_main or not BROKEN:  # fault
        trainer.save(os.path.join(OUT, "final.pt"))  # fault
    dist.barrier()  # fault
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
