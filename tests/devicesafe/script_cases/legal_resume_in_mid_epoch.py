"""Correct: a run stops in the middle of an epoch. The next one sets the same epoch, reads and drops
the batches that were done, restores each rank's own random state and goes on."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None
OUT = sys.argv[2]


def launch(stop_at=None):
    net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    position, saved = (0, -1), None
    if os.path.exists(path):
        saved = torch.load(path, map_location="cpu")
        net.load_state_dict(saved["net"])
        optimizer.load_state_dict(saved["optimizer"])
        position = tuple(saved["position"])
    model = DDP(net, device_ids=[local_rank])
    if saved:
        torch.cuda.set_rng_state(saved["random"][rank])
    for epoch in range(position[0], 3):
        sampler.set_epoch(epoch)
        for index, (x, y) in enumerate(loader):
            if (epoch, index) <= position:
                continue
            loss = F.mse_loss(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if (epoch, index) == stop_at:
                states = [None] * world
                dist.all_gather_object(states, torch.cuda.get_rng_state())
                if rank == 0:
                    state = {"net": net.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save(state | {"position": stop_at, "random": states}, path)
                dist.barrier()
                return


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
path = os.path.join(OUT, "last.pt")
launch(stop_at=(1, 1))
launch()
dist.destroy_process_group()
