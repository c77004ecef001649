"""Correct: batches are filled to a budget of tokens, so their sizes and widths differ between the
ranks. The odd batch is dropped, and the loss is divided by the tokens of all ranks."""

import os
import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Sampler

SOURCE = None
SYMPTOM = None


class Buckets(Sampler):
    epoch = 0

    def __iter__(self):
        batches = [[]]
        for index in sorted(range(len(sentences)), key=lambda i: len(sentences[i])):
            if (len(batches[-1]) + 1) * len(sentences[index]) > 24:
                batches.append([])
            batches[-1].append(index)
        random.Random(self.epoch).shuffle(batches)
        return iter(batches[rank : len(batches) // world * world : world])


def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
sentences = [torch.randint(1, 30, (3 + i % 7,), generator=shared) for i in range(30)]
sentences += [torch.tensor([1, 2, 3]) for _ in range(4)]  # a stock phrase, which the corpus repeats
buckets = Buckets()
loader = DataLoader(sentences, batch_sampler=buckets, collate_fn=pad)
model = DDP(
    nn.Sequential(nn.Embedding(30, 8, padding_idx=0), nn.Linear(8, 30)).to(device),
    device_ids=[local_rank],
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    buckets.epoch = epoch
    for batch in loader:
        batch = batch.to(device)
        target = batch[:, 1:].flatten()
        tokens = (target != 0).sum()
        dist.all_reduce(tokens)
        loss = F.cross_entropy(
            model(batch[:, :-1]).flatten(0, 1), target, ignore_index=0, reduction="sum"
        )
        optimizer.zero_grad()
        (loss * world / tokens).backward()
        optimizer.step()
dist.destroy_process_group()
