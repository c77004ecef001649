"""Each output is merged by its own kind of collective, in the order of a dictionary that each rank
fills from its own requests. One rank reduces while the other gathers."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

SOURCE = "https://github.com/NVIDIA/nvalchemi-toolkit/pull/143"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"


def merge(name, value):
    if name == "energy":
        dist.all_reduce(value)  # fault
        return value
    whole = value.new_empty(world * len(value), 3)
    dist.all_gather_into_tensor(whole, value)  # fault
    return whole


def main():
    potential = (
        nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 1)).to(device).requires_grad_(False)
    )
    for p in potential.parameters():
        dist.broadcast(p, src=0)
    atoms = torch.randn(10, 3, generator=shared).chunk(world)[rank].to(device)
    requests = [["energy"], ["forces"], ["energy", "forces"], ["energy", "forces"]][rank::world]
    wanted = dict.fromkeys(name for request in requests for name in request)  # fault
    for _ in range(3):
        atoms.requires_grad_()
        energy = potential(atoms).sum()
        (slope,) = torch.autograd.grad(energy, atoms)
        local = {"energy": energy.detach().clone(), "forces": -slope.contiguous()}
        merged = {}
        for name in wanted if BROKEN else sorted(wanted):  # fault
            merged[name] = merge(name, local[name])  # fault
        atoms = atoms.detach() + 0.1 * local["forces"]
        if rank == 0:
            print(merged["energy"].item(), merged["forces"].abs().max().item())


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
main()
dist.destroy_process_group()
