"""The snapshot was written by rank 0, so torch.load puts its tensors back on GPU 0 in every
process. Each rank then keeps a context and memory on that card."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/pytorch/examples/issues/1078"
SYMPTOM = "silent"
FINDING = "warning foreign_gpu"
BROKEN = sys.argv[1] == "broken"
OUT = sys.argv[2]


def restore(path, net, optimizer, device):
    snapshot = torch.load(path, map_location=None if BROKEN else device)  # fault
    net.load_state_dict(snapshot["net"])
    optimizer.load_state_dict(snapshot["optimizer"])
    return snapshot["epoch"] + 1


def launch(loader, device, until):
    path, start = os.path.join(OUT, "snapshot.pt"), 0
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    if os.path.exists(path):
        start = restore(path, net, optimizer, device)  # fault
    model, sampler = DDP(net, device_ids=[device.index]), loader.sampler
    for epoch in range(start, until):
        sampler.set_epoch(epoch)
        for x, y in loader:
            loss = F.mse_loss(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            torch.save(
                {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, path
            )
        dist.barrier()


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
    launch(loader, device, until=1)
    launch(loader, device, until=2)  # stands for a second launch, which resumes
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
