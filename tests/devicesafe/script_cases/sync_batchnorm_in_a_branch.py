"""The temporal block is skipped on the first frame of a clip, and the ranks' clips differ in
length. One rank waits in that block's SyncBatchNorm, which the other does not call."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

SOURCE = "https://github.com/pytorch/pytorch/issues/44957"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"


class VideoNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 8)
        self.temporal = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())  # fault
        self.head = nn.Linear(8, 1)

    def forward(self, frame, first):
        features = self.encoder(frame)
        if not (BROKEN and first):  # fault
            features = features + (0.0 if first else 1.0) * self.temporal(features)  # fault
        return self.head(features)


local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
net = nn.SyncBatchNorm.convert_sync_batchnorm(VideoNet())  # fault
model = DDP(net.to(device), device_ids=[local_rank], find_unused_parameters=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
clip_length = 3 + rank
for step in range(8):
    frame, target = torch.randn(4, 4, device=device), torch.randn(4, 1, device=device)
    loss = F.mse_loss(model(frame, first=step % clip_length == 0), target)  # fault
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
