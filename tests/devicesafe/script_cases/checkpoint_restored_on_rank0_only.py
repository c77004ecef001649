"""Only rank 0 restores the checkpoint, after DDP has made its one broadcast. The other rank goes on
from fresh weights, and the replicas never meet."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/vllm-project/speculators/pull/926"
SYMPTOM = "silent"
FINDING = "error diverged"
BROKEN = sys.argv[1] == "broken"
OUT = sys.argv[2]


def build(device):
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    model = DDP(net.to(device), device_ids=[device.index])  # fault
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def train_epoch(model, optimizer, loader, epoch, device):
    sampler = loader.sampler
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def resume(model, optimizer, path):
    if BROKEN and dist.get_rank() != 0:  # fault
        return  # fault
    saved = torch.load(path, map_location="cpu")  # fault
    model.module.load_state_dict(saved["net"])  # fault
    optimizer.load_state_dict(saved["optimizer"])  # fault


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.manual_seed(100 + rank)
    shared = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
    loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))
    path = os.path.join(OUT, "last.pt")
    model, optimizer = build(device)
    train_epoch(model, optimizer, loader, 0, device)
    if rank == 0:
        torch.save({"net": model.module.state_dict(), "optimizer": optimizer.state_dict()}, path)
    dist.barrier()
    model, optimizer = build(device)  # stands for a second launch
    resume(model, optimizer, path)  # fault
    for epoch in (1, 2):
        train_epoch(model, optimizer, loader, epoch, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
