"""Each validation batch is padded to its own longest sentence, so the ranks gather predictions of
different widths. NCCL does not compare sizes and gets stuck."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

SOURCE = "https://github.com/huggingface/accelerate/issues/167"
SYMPTOM = "hang"
FINDING = "error collective_mismatch"
BROKEN = sys.argv[1] == "broken"


def collate(sentences):
    return pad_sequence(sentences, batch_first=True)  # fault


def gather(tags):
    if not BROKEN:  # fault
        width = torch.tensor(tags.shape[1], device=tags.device)
        dist.all_reduce(width, op=dist.ReduceOp.MAX)
        tags = F.pad(tags, (0, int(width) - tags.shape[1]), value=-1)
    parts = [torch.empty_like(tags) for _ in range(dist.get_world_size())]  # fault
    dist.all_gather(parts, tags)  # fault
    return torch.cat(parts)


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(100 + rank)
    shared = torch.Generator().manual_seed(0)
    train = [torch.randint(1, 50, (5 + i % 4,), generator=shared) for i in range(16)]
    held_out = [torch.randint(1, 50, (n,), generator=shared) for n in (4, 9, 5, 7, 8, 3, 6, 5)]
    sampler = DistributedSampler(train)
    loader = DataLoader(train, batch_size=4, sampler=sampler, collate_fn=collate)
    val_loader = DataLoader(held_out[rank::world], batch_size=2, collate_fn=collate)
    net = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 3))
    model = DDP(net.to(device), device_ids=[local_rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for tokens in loader:
            tokens = tokens.to(device)
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten() % 3)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            for tokens in val_loader:
                tags = gather(net(tokens.to(device)).argmax(-1))  # fault
                if rank == 0:
                    print(tags.tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
