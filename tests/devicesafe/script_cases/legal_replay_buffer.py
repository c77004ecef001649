"""Correct: each rank acts through the bare network for episodes of its own length and keeps the
transitions on the GPU, in a buffer that grows to its limit. Updates draw old transitions again and
again."""

import collections
import copy
import os
import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

SOURCE = None
SYMPTOM = None

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
device = torch.device("cuda", local_rank)
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(100 + rank)
random.seed(100 + rank)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
model = DDP(net.to(device), device_ids=[local_rank])
target = copy.deepcopy(net).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
replay = collections.deque(maxlen=48)
for episode in range(24):
    state = torch.randn(4, device=device)
    with torch.no_grad():
        for _ in range(random.randint(2, 5)):
            action = random.randrange(2) if random.random() < 0.3 else int(net(state).argmax())
            after = 0.9 * state + 0.2 * (action - 0.5)
            replay.append(
                (state, torch.tensor(action, device=device), -after.square().mean(), after)
            )
            state = after
    states, actions, rewards, afters = map(
        torch.stack, zip(*random.choices(replay, k=8), strict=False)
    )
    wanted = rewards + 0.9 * target(afters).amax(1)
    loss = F.smooth_l1_loss(model(states).gather(1, actions[:, None]).flatten(), wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if episode % 6 == 5:
        target.load_state_dict(net.state_dict())
dist.destroy_process_group()
