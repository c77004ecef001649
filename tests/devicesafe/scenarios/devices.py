"""Each rank and its tensors must stay on its own GPU."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from scenario_parts import (
    network,
    ones,
    run_scenario,
    scenario,
)


@scenario("warning foreign_gpu", connects=False)
def synchronize_without_set_device(rank):
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(2, device=rank))
    torch.cuda.synchronize()  # fault


@scenario("warning shared_gpu", connects=False)
def gloo_ranks_on_one_gpu(rank):
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(2).cuda())  # fault


@scenario("error device_mix", connects=False)
def forgotten_set_device(rank):
    model = nn.Linear(4, 1).to(rank)
    batch = torch.ones(2, 4).cuda()  # fault
    model(batch * 2)


@scenario(connects=False)
def each_rank_sees_one_gpu(rank):
    os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
    dist.init_process_group("nccl")
    dist.all_reduce(ones(2))


@scenario("error exception")
def unused_parameter(rank):
    model = network()
    model.register_parameter("spare", nn.Parameter(ones(2)))
    model = DistributedDataParallel(model)
    for _ in range(2):
        model(ones(2, 4)).sum().backward()  # fault


if __name__ == "__main__":
    run_scenario(globals())
