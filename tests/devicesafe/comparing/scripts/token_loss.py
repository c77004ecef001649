import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(0)
tokens, lengths = torch.randint(16, (32, 13)), torch.randint(1, 13, (32, 1))
data = TensorDataset(tokens[:, :-1], tokens[:, 1:].masked_fill(torch.arange(12) >= lengths, -100))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(16, 16).cuda())
optimizer = torch.optim.AdamW(model.parameters())
for inputs, targets in DataLoader(data, batch_size=4, sampler=DistributedSampler(data)):
    logits = model(inputs.cuda())
    loss = F.cross_entropy(logits.flatten(0, 1), targets.cuda().flatten(), ignore_index=-100)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
