"""A moving average of the codebook's spread is stored in a buffer without detaching it. Each value
refers to the one before, so every step's tensors stay on the GPU."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

SOURCE = "https://github.com/lucidrains/vector-quantize-pytorch/pull/57"
SYMPTOM = "silent"
FINDING = "warning memory_growth"
BROKEN = sys.argv[1] == "broken"


class Quantizer(nn.Module):
    def __init__(self, codes, width):
        super().__init__()
        self.encoder = nn.Linear(4, width)
        self.codebook = nn.Parameter(torch.randn(codes, width))
        self.register_buffer("spread", torch.ones(width))

    def track(self):
        codebook = self.codebook if BROKEN else self.codebook.detach()  # fault
        centred = codebook - codebook.mean(0)  # fault
        self.spread = 0.9 * self.spread + 0.1 * centred.square().mean(0)  # fault

    def forward(self, x):
        self.track()  # fault
        z = self.encoder(x)
        nearest = (z @ self.codebook.T).argmax(1)
        return F.mse_loss(z, self.codebook[nearest])


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
net = Quantizer(1024, 64).to(device)
model = DDP(net, device_ids=[local_rank], broadcast_buffers=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(40):
    loss = model(torch.randn(8, 4, device=device))  # fault
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
if rank == 0:
    print("spread", net.spread.mean().item())
dist.destroy_process_group()
