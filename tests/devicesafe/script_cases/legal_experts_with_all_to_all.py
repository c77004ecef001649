"""Correct: each rank owns one expert, which DDP is told to ignore. Tokens go to their expert and
back by all_to_all_single, in uneven numbers, inside an autograd function."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sending, receiving):
        ctx.back = receiving, sending
        result = rows.new_empty(sum(receiving), rows.shape[1])
        dist.all_to_all_single(result, rows.contiguous(), receiving, sending)
        return result

    @staticmethod
    def backward(ctx, grad):
        return Exchange.apply(grad, *ctx.back), None, None


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.router, self.head = nn.Linear(4, 8), nn.Linear(8, world), nn.Linear(8, 1)
        self.expert = nn.Linear(8, 8)

    def forward(self, x):
        x = self.stem(x)
        weight, choice = self.router(x).softmax(1).max(1)
        order, counts = choice.argsort(), torch.bincount(choice, minlength=world)
        incoming = torch.empty_like(counts)
        dist.all_to_all_single(incoming, counts)
        sending, receiving = counts.tolist(), incoming.tolist()
        done = self.expert(Exchange.apply(x[order], sending, receiving)).tanh()
        return self.head(
            x + weight[:, None] * Exchange.apply(done, receiving, sending)[order.argsort()]
        )


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randn(24, 4, generator=shared), torch.randn(24, 1, generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = Mixture().to(device)
DDP._set_params_and_buffers_to_ignore_for_model(net, ["expert.weight", "expert.bias"])
model = DDP(net, device_ids=[local_rank])
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        F.mse_loss(model(x.to(device)), y.to(device)).backward()
        for p in net.expert.parameters():
            p.grad /= world
        optimizer.step()
dist.destroy_process_group()
