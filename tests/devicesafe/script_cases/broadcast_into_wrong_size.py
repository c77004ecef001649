"""Each rank broadcasts its candidate centres in turn. The sizes that were exchanged are of the
wrong dimension, so the receiver's buffer is smaller than what is sent."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F

SOURCE = "https://github.com/lucidrains/vector-quantize-pytorch/issues/25"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"


def from_everyone(mine):
    size = torch.tensor([mine.shape[0 if BROKEN else 1]], device=device)  # fault
    sizes = [torch.zeros_like(size) for _ in range(world)]
    dist.all_gather(sizes, size)
    pieces = []
    for source, n in enumerate(sizes):
        piece = mine if source == rank else mine.new_empty(1, int(n), mine.shape[2])  # fault
        dist.broadcast(piece, src=source)  # fault
        pieces.append(piece)
    return torch.cat(pieces, dim=1)


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
points = torch.randn(40, 4, generator=shared)[rank::world].to(device)
centres = from_everyone(points[None, : 3 + rank].contiguous())[0]  # fault
for _ in range(3):
    owner = F.one_hot(torch.cdist(points, centres).argmin(1), len(centres)).float()
    sums, counts = owner.T @ points, owner.sum(0)
    dist.all_reduce(sums)
    dist.all_reduce(counts)
    centres = sums / counts.clamp(min=1)[:, None]
dist.destroy_process_group()
