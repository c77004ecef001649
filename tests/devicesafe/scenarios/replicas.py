"""Replicas must stay equal."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from scenario_parts import (
    average_gradients,
    network,
    ones,
    run_scenario,
    scenario,
    step,
)


@scenario("warning diverged")
def averaged_by_hand_from_different_weights(rank):
    model = nn.Linear(4, 1).cuda()  # fault
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(5, 4).cuda()).square().mean().backward()
        average_gradients(model.parameters())
        optimizer.step()


@scenario("warning unaveraged")
def one_gradient_left_out_by_hand(rank):
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(ones(5, 4) * (rank + 1)).square().mean().backward()
        average_gradients(list(model.parameters())[1:])
        optimizer.step()  # fault


@scenario("error diverged")
def one_rank_skips_a_step(rank):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(4):
        model(torch.randn(5, 4).cuda()).sum().backward()
        if (rank, number) != (1, 1):
            optimizer.step()  # fault


@scenario("error diverged")
def optimizer_state_loaded_on_one_rank(rank):
    model = DistributedDataParallel(network())
    earlier, optimizer = (torch.optim.Adam(model.parameters()) for _ in range(2))
    step(model, earlier)
    if rank == 0:
        optimizer.load_state_dict(earlier.state_dict())  # fault
    for _ in range(3):
        step(model, optimizer)


@scenario("warning diverged")
def own_noise_on_averaged_gradients(rank):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.randn(5, 4).cuda()).sum().backward()
        for parameter in model.parameters():
            parameter.grad.add_(torch.randn_like(parameter))  # fault
        optimizer.step()


@scenario()
def best_weights_loaded_on_one_rank_at_the_end(rank):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        step(model, optimizer)
    if rank == 0:
        model.module.load_state_dict(network().state_dict())
    model.module(torch.randn(5, 4).cuda()).sum().backward()  # a saliency map
    dist.destroy_process_group()


@scenario()
def saliency_on_one_rank_between_backward_and_step(rank):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        model(torch.randn(5, 4).cuda()).sum().backward()
        if rank == 0:
            batch = ones(1, 4, requires_grad=True)
            model.module(batch).sum().backward(inputs=[batch])
        optimizer.step()


@scenario()
def function_transforms(rank):
    model, batch = network(), ones(5, 4)
    weights = dict(model.named_parameters())
    torch.func.grad(lambda w: torch.func.functional_call(model, w, (batch,)).sum())(weights)


def scaled_step(clip):
    model, scaler = DistributedDataParallel(network()), torch.amp.GradScaler()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler.scale(model(ones(2, 4)).sum()).backward()
    clip(list(model.parameters()), scaler)
    scaler.step(optimizer)


@scenario("error clipped_scaled")
def scaled_gradients_clamped_by_hand(rank):
    scaled_step(lambda weights, _: weights[0].grad.clamp_(-1, 1))  # fault


@scenario()
def scaled_gradients_clipped_to_a_scaled_bound(rank):
    scaled_step(lambda weights, scaler: torch.nn.utils.clip_grad_norm_(weights, scaler.get_scale()))


if __name__ == "__main__":
    run_scenario(globals())
