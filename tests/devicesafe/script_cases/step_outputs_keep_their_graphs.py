"""Each step returns two extra losses that are kept for the epoch's summary. No backward pass frees
their graphs, so GPU memory grows with every step."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

SOURCE = "https://github.com/pdearena/pdearena/pull/4"
SYMPTOM = "silent"
FINDING = "warning memory_growth"
BROKEN = sys.argv[1] == "broken"


def training_step(model, fields):
    prediction, target = model(fields), fields.roll(1, -1)  # fault
    loss = F.mse_loss(prediction, target)
    scalar = F.mse_loss(prediction[:, :1], target[:, :1])  # fault
    vector = F.mse_loss(prediction[:, 1:], target[:, 1:])  # fault
    if not BROKEN:  # fault
        scalar, vector = scalar.item(), vector.item()
    return loss, {"scalar": scalar, "vector": vector}  # fault


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.manual_seed(100 + rank)
    net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GELU(), nn.Conv2d(4, 3, 1))
    model = DDP(net.to(device), device_ids=[local_rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    outputs = []
    for _ in range(40):
        loss, extras = training_step(model, torch.randn(4, 3, 64, 64, device=device))  # fault
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        outputs.append(extras)  # fault
    if rank == 0:
        print({key: float(sum(o[key] for o in outputs)) / len(outputs) for key in outputs[0]})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
