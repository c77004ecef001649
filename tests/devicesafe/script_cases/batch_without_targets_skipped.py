"""A batch without any valid target raises, and the rank that drew it goes on to the next. It ends
the epoch one backward pass short, and the other rank waits for its gradients."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

SOURCE = "https://github.com/NVIDIA-NeMo/Automodel/pull/2468"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"


class NoTargets(Exception):
    pass


def valid_rows(labels):
    rows = labels >= 0
    if not rows.any():  # fault
        raise NoTargets  # fault
    return rows


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(100 + rank)
    shared = torch.Generator().manual_seed(0)
    batches = [
        (torch.randn(4, 4, generator=shared), torch.randint(3, (4,), generator=shared))
        for _ in range(8)
    ]
    batches[5][1].fill_(-1)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    model = DDP(net.to(device), device_ids=[local_rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(2):
        seen = torch.zeros(2, device=device)
        for index in torch.randperm(8, generator=shared).tolist()[rank::world]:
            x, y = (t.to(device) for t in batches[index])
            try:
                rows = valid_rows(y)  # fault
            except NoTargets:  # fault
                rows = None
            usable = torch.tensor(int(rows is not None), device=device)
            if not BROKEN:  # fault
                dist.all_reduce(usable, op=dist.ReduceOp.MIN)
            if not usable.item():  # fault
                continue  # fault
            loss = F.cross_entropy(model(x)[rows], y[rows])
            optimizer.zero_grad()
            loss.backward()  # fault
            optimizer.step()
            seen[0] += loss.detach()
            seen[1] += 1
        dist.all_reduce(seen)
        if rank == 0:
            print(epoch, (seen[0] / seen[1]).item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
