"""Correct: two wrapped networks are trained in turn. The generator's loss goes through the
unwrapped critic, whose local gradients are thrown away. Previews use one fixed latent on every
rank."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.manual_seed(100 + rank)
    shared = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(32, 4, generator=shared) + 2)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=4, sampler=sampler)
    preview = torch.randn(4, 3, generator=shared).to(device)
    generator = DDP(
        nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 4)).to(device),
        device_ids=[local_rank],
    )
    critic = DDP(
        nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(), nn.Linear(8, 1)).to(device),
        device_ids=[local_rank],
    )
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=0.01)
    c_optimizer = torch.optim.Adam(critic.parameters(), lr=0.01)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for step, (real,) in enumerate(loader):
            with torch.no_grad():
                fake = generator.module(torch.randn(len(real), 3, device=device))
            on_real, on_fake = critic(torch.cat([real.to(device), fake])).chunk(2)
            c_optimizer.zero_grad()
            (F.softplus(-on_real) + F.softplus(on_fake)).mean().backward()
            c_optimizer.step()
            if step % 2 == 1:
                g_optimizer.zero_grad()
                fake = generator(torch.randn(len(real), 3, device=device))
                F.softplus(-critic.module(fake)).mean().backward()
                g_optimizer.step()
        with torch.no_grad():
            samples = generator.module(preview)
        if rank == 0:
            torch.save(samples.cpu(), os.path.join(OUT, f"preview{epoch}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
