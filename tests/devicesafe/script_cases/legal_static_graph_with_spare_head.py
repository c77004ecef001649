"""Correct: static_graph lets one block be checkpointed twice and one head stay unused. The
gradients are views into DDP's buckets and are zeroed in place."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = (
            nn.Linear(4, 8),
            nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh()),
        )
        self.head, self.spare = nn.Linear(8, 1), nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):
            x = checkpoint(self.block, x, use_reentrant=True)
        return self.head(x)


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
model = DDP(
    Net().to(device), device_ids=[local_rank], static_graph=True, gradient_as_bucket_view=True
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        F.mse_loss(model(x.to(device)), y.to(device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
dist.destroy_process_group()
