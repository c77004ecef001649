"""Correct: hooks start each gradient's all_reduce during the backward pass, and the step waits for
them, in an order that depends on the rank. The loss is reduced in the background and read a step
later."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SOURCE = None
SYMPTOM = None


def main():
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
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    for work in [dist.broadcast(p.detach(), src=0, async_op=True) for p in net.parameters()]:
        work.wait()
    pending, report = [], None

    def start_reduction(p):
        p.grad.div_(world)
        pending.append(dist.all_reduce(p.grad, async_op=True))

    for p in net.parameters():
        p.register_post_accumulate_grad_hook(start_reduction)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in loader:
            loss = F.mse_loss(net(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            while pending:
                pending.pop(0 if rank == 0 else -1).wait()
            optimizer.step()
            if report is not None:
                report[0].wait()
                if rank == 0:
                    print("previous loss", report[1].item() / world)
            total = loss.detach().clone()
            report = dist.reduce(total, dst=0, async_op=True), total
    report[0].wait()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
