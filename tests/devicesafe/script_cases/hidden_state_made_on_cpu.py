"""The first hidden state of an LSTM is made with torch.zeros and no device, so it meets inputs that
are on the GPU."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/Lightning-AI/pytorch-lightning/issues/3738"
SYMPTOM = "crash"
FINDING = "error device_mix"
BROKEN = sys.argv[1] == "broken"


class CharModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 6)
        self.lstm = nn.LSTM(6, 8, batch_first=True)
        self.out = nn.Linear(8, 20)

    def first_state(self, tokens):
        where = None if BROKEN else tokens.device  # fault
        hidden = torch.zeros(1, len(tokens), 8, device=where)  # fault
        cell = torch.zeros(1, len(tokens), 8, device=where)  # fault
        return hidden, cell

    def forward(self, tokens):
        states, _ = self.lstm(self.embedding(tokens), self.first_state(tokens))  # fault
        return self.out(states)


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(torch.randint(20, (24, 7), generator=shared))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = CharModel()
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for (text,) in loader:
        text = text.to(device)
        loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
dist.destroy_process_group()
