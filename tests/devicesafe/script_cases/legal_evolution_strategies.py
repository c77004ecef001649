"""Correct: every rank draws the same population of perturbations and scores its own members on the
same data. Only the scores are gathered, and no backward pass is ever run."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
x, y = torch.randn(16, 4, device=device), torch.randn(16, 1, device=device)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
centre = nn.utils.parameters_to_vector(net.parameters()).detach().clone().requires_grad_()
optimizer = torch.optim.Adam([centre], lr=0.02)
with torch.no_grad():
    for _ in range(6):
        noise = torch.randn(4 * world, len(centre), device=device)
        mine = []
        for direction in noise.chunk(world)[rank]:
            nn.utils.vector_to_parameters(centre + 0.1 * direction, net.parameters())
            mine.append(F.mse_loss(net(x), y))
        scores = torch.empty(len(noise), device=device)
        dist.all_gather_into_tensor(scores, torch.stack(mine))
        centre.grad = (scores - scores.mean()) @ noise / (0.1 * len(noise))
        optimizer.step()
    nn.utils.vector_to_parameters(centre.clone(), net.parameters())
if rank == 0:
    torch.save(net.state_dict(), os.path.join(OUT, "final.pt"))
dist.destroy_process_group()
