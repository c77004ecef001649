"""The pair loss is computed wholly on embeddings that were gathered into a buffer, so it trains
nothing. The classification loss beside it keeps backward from complaining."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather as all_gather_with_grad
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/KevinMusgrave/pytorch-metric-learning/issues/10"
SYMPTOM = "silent"
FINDING = "warning cut_gradient"
BROKEN = sys.argv[1] == "broken"


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.classifier = nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        embeddings = self.trunk(x)
        return embeddings, self.classifier(embeddings)


def collect(part):
    whole = part.new_empty(world * len(part), *part.shape[1:])  # fault
    dist.all_gather_into_tensor(whole, part.contiguous())  # fault
    return whole


def pair_loss(embeddings, labels):
    distance = (embeddings[:, None] - embeddings[None]).square().sum(-1)
    return torch.where(labels[:, None] == labels[None], distance, (1 - distance).relu()).mean()


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(
    torch.randn(24, 4, generator=shared), torch.randint(3, (24,), generator=shared)
)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
model = DDP(Embedder().to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        y = y.to(device)
        embeddings, logits = model(x.to(device))
        everyone = (  # fault
            collect(embeddings) if BROKEN else torch.cat(all_gather_with_grad(embeddings))
        )
        loss = F.cross_entropy(logits, y) + pair_loss(everyone, collect(y))  # fault
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
