"""The first weights are shared by pickling a CUDA state_dict. Unpickling rebuilds the tensors on
the sender's GPU, so every rank takes a context and memory on GPU 0."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

SOURCE = "https://github.com/leggedrobotics/rsl_rl/pull/233"
SYMPTOM = "silent"
FINDING = "warning foreign_gpu"
BROKEN = sys.argv[1] == "broken"


def share_weights(policy):
    if BROKEN:
        payload = [policy.state_dict()]  # fault
        dist.broadcast_object_list(payload, src=0)  # fault
        policy.load_state_dict(payload[0])  # fault
    else:
        for tensor in policy.state_dict().values():
            dist.broadcast(tensor, src=0)


def average_gradients(policy):
    grads = [p.grad for p in policy.parameters()]
    flat = torch.cat([g.flatten() for g in grads])
    dist.all_reduce(flat)
    flat /= dist.get_world_size()
    for grad, piece in zip(grads, flat.split([g.numel() for g in grads]), strict=False):
        grad.copy_(piece.view_as(grad))


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
policy = nn.Sequential(nn.Linear(4, 16), nn.ELU(), nn.Linear(16, 2)).to(device)
share_weights(policy)  # fault
optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
for _ in range(6):
    observations = torch.randn(8, 4, device=device)
    optimizer.zero_grad()
    (policy(observations) + observations[:, :2]).square().mean().backward()
    average_gradients(policy)
    optimizer.step()
dist.destroy_process_group()
