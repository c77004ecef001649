"""Only the rank that writes the checkpoint asks for the full state dict. Collecting the shards
needs every rank."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = "https://github.com/huggingface/accelerate/issues/2000"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"

local_rank = int(os.environ["LOCAL_RANK"])
CUDA = torch.cuda.is_available()
if CUDA:
    torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank) if CUDA else torch.device("cpu")
dist.init_process_group("nccl" if CUDA else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(32, 4), torch.randn(32, 2))
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
mesh = init_device_mesh(device.type, (world,))
for part in (model[0], model[2], model):
    fully_shard(part, mesh=mesh)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8 // world, sampler=sampler)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    path = os.path.join(sys.argv[2], f"epoch{epoch}.pt")
    if BROKEN:
        if rank == 0:  # fault
            torch.save(get_model_state_dict(model, options=whole), path)  # fault
    else:
        state = get_model_state_dict(model, options=whole)
        if rank == 0:
            torch.save(state, path)
    dist.barrier()
print(
    "RESULT",
    rank,
    "weights",
    round(sum(p.full_tensor().abs().sum().item() for p in model.parameters()), 5),
)
dist.destroy_process_group()
