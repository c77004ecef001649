"""A DDP loop of the given number of steps, on GPUs if there are any. It saves once if asked to."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS, EPOCH = int(sys.argv[1]), 8
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
tokens = torch.randint(256, (EPOCH * 2 * 8, 33))
data = TensorDataset(tokens[:, :-1], tokens[:, 1:])
layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2)]
net = nn.Sequential(nn.Embedding(256, 64), *layers, nn.Linear(64, 256)).to(device)
optimizer, step = torch.optim.AdamW(net.parameters()), 0
if os.path.exists("last.pt"):
    weights, state, step = torch.load("last.pt", device)
    net.load_state_dict(weights)
    optimizer.load_state_dict(state)
model = nn.parallel.DistributedDataParallel(net)
sampler: DistributedSampler = DistributedSampler(data)
torch.manual_seed(dist.get_rank())
while step < STEPS:
    sampler.set_epoch(step // EPOCH)
    for inputs, targets in DataLoader(data, 8, sampler=sampler):
        optimizer.zero_grad()
        logits = model(inputs.to(device))
        nn.functional.cross_entropy(logits.flatten(0, 1), targets.to(device).flatten()).backward()
        optimizer.step()
        step += 1
    if step == EPOCH and "save" in sys.argv and dist.get_rank() == 0:
        torch.save((net.state_dict(), optimizer.state_dict(), step), "last.pt")
dist.destroy_process_group()
