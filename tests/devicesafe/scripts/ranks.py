"""Trains under DDP and compares with the CPU. Runs under torchrun, or spawns its own ranks."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def main(rank, rendezvous):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rendezvous, rank=rank, world_size=2)
    torch.manual_seed(0)
    reference = network()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)).cuda()
    model = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    batches = torch.randn(22, 4).split(8)
    train(reference, batches)
    train(model, [batch[rank::2].cuda() for batch in batches])
    trained = {name: value.cpu() for name, value in model.module.state_dict().items()}
    torch.testing.assert_close(trained, dict(reference.state_dict()), atol=1e-5, rtol=0)

    with pytest.raises(RuntimeError, match="No backend type"):
        dist.all_reduce(torch.ones(1))
    host = dist.new_group(backend="gloo")
    dist.all_reduce(torch.ones(1), group=host)
    for group in (None, host):
        devices = [None, None]
        dist.all_gather_object(devices, str(next(model.parameters()).device), group=group)
    dist.barrier()
    sys.stdout.write(f"rank {rank} saw {devices}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    rendezvous = f"file://{os.path.abspath('rendezvous')}"
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), rendezvous)
    else:
        torch.multiprocessing.spawn(main, (rendezvous,), nprocs=2)
