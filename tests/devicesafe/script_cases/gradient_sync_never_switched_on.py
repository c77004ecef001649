"""A hand-written wrapper averages gradients only while a flag is set, which should be on the last
micro-batch. The test for it is never true, so each rank trains alone."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/huggingface/picotron/pull/5"
SYMPTOM = "silent"
FINDING = "warning unaveraged"
BROKEN = sys.argv[1] == "broken"
OUT = sys.argv[2]

MICRO_BATCHES = 3


class Replicated(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module, self.sync = module, False
        for p in module.parameters():
            dist.broadcast(p.detach(), src=0)

    def forward(self, x):
        return self.module(x)

    def backward(self, loss):
        loss.backward()  # fault
        if self.sync:  # fault
            for p in self.parameters():
                dist.all_reduce(p.grad)
                p.grad /= dist.get_world_size()


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
model = Replicated(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1)).to(device))  # fault
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)  # fault
last = MICRO_BATCHES if BROKEN else MICRO_BATCHES - 1  # fault
for _ in range(6):
    optimizer.zero_grad()
    for micro in range(MICRO_BATCHES):
        x = torch.randn(4, 4, device=device)
        model.sync = micro == last  # fault
        loss = F.mse_loss(model(x), x.sum(1, keepdim=True)) / MICRO_BATCHES
        model.backward(loss)  # fault
    optimizer.step()  # fault
if rank == 0:
    torch.save(model.module.state_dict(), os.path.join(OUT, "final.pt"))
dist.destroy_process_group()
