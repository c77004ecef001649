"""Correct: each rank holds one stage, of the same shape as the other's. Both read the same batches,
one for the inputs and one for the targets. Activations and their gradients go by send and recv."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]


def first_stage(stage, x):
    outputs = [stage(chunk) for chunk in x.chunk(2)]
    for output in outputs:
        dist.send(output.detach(), 1)
    for output in outputs:
        grad = torch.empty_like(output)
        dist.recv(grad, 1)
        output.backward(grad)


def last_stage(stage, y):
    inputs = []
    for target in y.chunk(2):
        hidden = torch.empty_like(target)
        dist.recv(hidden, 0)
        inputs.append(hidden.requires_grad_())
        (F.mse_loss(stage(hidden), target) / 2).backward()
    for hidden in inputs:
        dist.send(hidden.grad, 0)


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.manual_seed(100 + rank)
    shared = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(24, 6, generator=shared), torch.randn(24, 6, generator=shared))
    loader = DataLoader(data, batch_size=8, shuffle=True, generator=shared)
    stage = nn.Sequential(nn.Linear(6, 6), nn.Tanh()).to(device)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.05)
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            if rank == 0:
                first_stage(stage, x.to(device))
            else:
                last_stage(stage, y.to(device))
            optimizer.step()
    torch.save(stage.state_dict(), os.path.join(OUT, f"stage{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
