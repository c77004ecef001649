"""Each rank and its tensors must stay on its own GPU."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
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


@scenario(connects=False)
def mesh_selects_the_gpu_of_a_bound_group(rank):
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    dist.barrier()
    torch.ones(1).pin_memory() if rank == 0 else torch.accelerator.memory_allocated()
    assert not torch.cuda.is_initialized()
    init_device_mesh("cuda", (2,))
    assert torch.cuda.current_device() == rank


@scenario("error collective" if torch.__version__ >= (2, 16) else None, connects=False)
def gpus_in_reverse_without_a_device_id(rank):
    torch.cuda.set_device(1 - rank)
    dist.init_process_group("nccl")
    dist.all_reduce(ones(1))  # fault


if __name__ == "__main__":
    run_scenario(globals())
