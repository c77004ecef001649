"""Two steps of a network that can be computed. Its argument names the network and how it runs."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.checkpoint import checkpoint

NETWORK = sys.argv[1]
torch.cuda.set_device(rank := int(os.environ["RANK"]))
torch.manual_seed(rank)
dist.init_process_group("nccl")


class Stack(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = (
                checkpoint(block, x, use_reentrant=False)
                if "checkpointing" in NETWORK
                else block(x)
            )
        return x


if "transformer" in NETWORK:
    blocks = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(2)]
    model, x = (
        Stack(nn.Embedding(500, 256), *blocks, nn.Linear(256, 500)),
        torch.randint(500, (4, 128)),
    )
else:
    layers = [(nn.Conv2d(c, 96, 3, padding=1), nn.BatchNorm2d(96), nn.ReLU()) for c in (3, 96)]
    blocks = [nn.Sequential(*each, nn.MaxPool2d(2)) for each in layers]
    model, x = (
        Stack(*blocks).to(
            memory_format=torch.channels_last if "ddp" in NETWORK else torch.contiguous_format
        ),
        torch.randn(8, 3, 32, 32),
    )
if "fsdp2" in NETWORK:
    for block in (*blocks, model):
        fully_shard(block)
elif "fsdp1" in NETWORK:
    model = FullyShardedDataParallel(model, device_id=rank)
else:
    model = nn.parallel.DistributedDataParallel(model.cuda())
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in NETWORK):
        loss = model(x.cuda()).float().logsumexp(-1).mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
