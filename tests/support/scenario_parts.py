"""What the programs in tests/devicesafe/scenarios/ are built from."""

import os
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    TensorDataset,
)


class Scenario(NamedTuple):
    finding: str | None  # such as "error deadlock". None for a correct program
    ranks: int
    connects: bool  # whether it starts on its own GPU and with a process group


def scenario(finding=None, ranks=2, connects=True):
    """Marks a function of the rank as a program. `# fault` marks the line that must be named."""

    def mark(function):
        function.scenario = Scenario(finding, ranks, connects)
        return function

    return mark


def run_scenario(functions):
    """Runs one rank of the scenario that the first command-line argument names."""
    function, rank = functions[sys.argv[1]], int(os.environ["RANK"])
    torch.default_generator.manual_seed(rank)
    if function.scenario.connects:
        torch.cuda.set_device(rank)
        torch.cuda.manual_seed(rank)
        dist.init_process_group("nccl")
    function(rank)
    if dist.is_initialized():
        dist.destroy_process_group()


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).cuda()


def dataset(size=24):
    return TensorDataset(torch.randn(size, 4, generator=torch.Generator().manual_seed(0)))


def step(model, optimizer, batch=None):
    optimizer.zero_grad()
    model(torch.randn(5, 4).cuda() if batch is None else batch.cuda()).square().mean().backward()
    optimizer.step()


def train(loader, epochs=1):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(epochs):
        for (batch,) in loader:
            step(model, optimizer, batch)


def average_gradients(parameters):
    for parameter in parameters:
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
