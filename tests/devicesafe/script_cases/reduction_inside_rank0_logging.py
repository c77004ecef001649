"""The logging helper has gained an all_reduce, but it is called on the main rank only. That rank
waits in it while the other is already averaging the next gradients."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/radixark/miles/pull/2684"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"


def error_rate(wrong, total):
    counts = torch.stack([wrong, total]).double()
    dist.all_reduce(counts)  # fault
    return (counts[0] / counts[1]).item()


def log_step(step, logits, labels):
    wrong = (logits.argmax(1) != labels).sum()
    rate = error_rate(wrong, torch.full_like(wrong, len(labels)))  # fault
    if dist.get_rank() == 0:
        print(f"step {step}: error rate {rate:.2f}")


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
shared = torch.Generator().manual_seed(0)
data = TensorDataset(
    torch.randn(24, 4, generator=shared), torch.randint(3, (24,), generator=shared)
)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
model = DDP(net.to(device), device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
step = 0
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        logits, y = model(x.to(device)), y.to(device)
        loss = F.cross_entropy(logits, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step % 2 == 0 and (rank == 0 or not BROKEN):  # fault
            log_step(step, logits.detach(), y)  # fault
dist.destroy_process_group()
