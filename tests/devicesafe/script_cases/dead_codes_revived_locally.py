"""The least used codes are replaced by vectors from the rank's own batch. The codebook is a
parameter, which DDP never sends again, so it differs from then on."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/lucidrains/vector-quantize-pytorch/pull/17"
SYMPTOM = "silent"
FINDING = "warning diverged"
BROKEN = sys.argv[1] == "broken"


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 3), nn.Linear(3, 4)
        self.codes = nn.Parameter(torch.randn(8, 3))  # fault

    def forward(self, x):
        z = self.encoder(x)
        chosen = torch.cdist(z.detach(), self.codes.detach()).argmin(1)
        q = self.codes[chosen]
        return (
            F.mse_loss(self.decoder(z + (q - z).detach()), x) + F.mse_loss(q, z),
            z.detach(),
            chosen,
        )

    @torch.no_grad()
    def revive(self, usage, z):
        fresh = z[:2].clone()  # fault
        if not BROKEN:  # fault
            dist.broadcast(fresh, src=0)
        self.codes[usage.argsort(stable=True)[:2]] = fresh  # fault


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
model = DDP(Quantizer().to(device), device_ids=[local_rank])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for epoch in range(3):
    sampler.set_epoch(epoch)
    usage = torch.zeros(8, device=device)
    for x, _ in loader:
        loss, z, chosen = model(x.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        usage += F.one_hot(chosen, 8).sum(0)
    dist.all_reduce(usage)
    model.module.revive(usage, z)  # fault
dist.destroy_process_group()
