"""A DDP loop for torchrun: `watched_loop.py MODEL STEPS`. Rank 0 prints the loop's seconds."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH_SIZE = 8


def main(name: str, steps: int) -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(2 * BATCH_SIZE * steps, 1 if name == "mlp" else 32, 64))
    layers: list[nn.Module] = [nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)]
    if name == "transformer":
        layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(4)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    start = time.perf_counter()
    for (batch,) in DataLoader(data, BATCH_SIZE, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        model(batch.cuda()).square().mean().backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(time.perf_counter() - start)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
