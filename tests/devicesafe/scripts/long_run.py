"""Prints by how many bytes the monitor and each rank grow over 300 steps, once they are warm."""

import gc
import sys
import tracemalloc
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from devicesafe import watch


def used():
    gc.collect()
    sys._clear_type_cache()  # it keeps a few thousand of the names that torch's C++ looks up
    return tracemalloc.get_traced_memory()[0]


def train(rank, folder, pause):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=2)
    data = TensorDataset(torch.randn(40, 4, generator=torch.Generator().manual_seed(0)))
    loader = DataLoader(data, 4, sampler=(sampler := DistributedSampler(data)))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tracemalloc.start()
    sizes = []
    for epochs in (range(10), range(10, 70)):
        for epoch in epochs:
            sampler.set_epoch(epoch)
            for (batch,) in loader:
                optimizer.zero_grad()
                model(batch.cuda()).square().mean().backward()
                optimizer.step()
            if rank == 0:
                torch.save(model.state_dict(), Path(folder, "last.pt"))
            dist.barrier()
        sizes.append(used())
        pause.wait()
        pause.wait()
    print(sizes[1] - sizes[0], flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with watch(2) as report:
        pause, sizes = mp.get_context("fork").Barrier(3), []
        ranks = mp.start_processes(train, (sys.argv[1], pause), 2, False, start_method="fork")
        tracemalloc.start()
        for _ in range(2):
            pause.wait(200)
            sizes.append(used())
            pause.wait()
        while not ranks.join():
            pass
    assert not report.findings, report
    print(sizes[1] - sizes[0])
