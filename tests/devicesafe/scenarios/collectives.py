"""Ranks must call the same collectives in the same order."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from scenario_parts import (
    network,
    ones,
    run_scenario,
    scenario,
    step,
)


@scenario("error collective_mismatch")
def other_dtypes(rank):
    dist.all_reduce(ones(2, dtype=torch.int32 if rank else torch.float32))  # fault


@scenario("error collective_mismatch")
def other_roots(rank):
    dist.broadcast(ones(2), src=rank)  # fault


@scenario("error collective_mismatch")
def other_reductions(rank):
    dist.all_reduce(ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)  # fault


@scenario("error collective_mismatch")
def all_to_all_with_wrong_splits(rank):
    dist.all_to_all_single(ones(4), ones(4), [2, 2], [1, 3])  # fault


@scenario("error collective_mismatch")
def message_of_another_size(rank):
    (dist.recv if rank else dist.send)(ones(2 + rank), 1 - rank)  # fault


@scenario("error collective_mismatch", ranks=3)
def third_rank_skips_a_collective(rank):
    if rank != 2:
        dist.all_reduce(ones(2))  # fault
    dist.barrier()


@scenario("error deadlock")
def two_groups_in_opposite_order(rank):
    groups = [dist.new_group(), dist.new_group()]
    dist.all_reduce(ones(2), group=groups[rank])  # fault
    dist.all_reduce(ones(2), group=groups[1 - rank])


@scenario("error deadlock")
def gradients_against_a_side_group(rank):
    side, model = dist.new_group(backend="gloo"), DistributedDataParallel(network())
    if rank == 0:
        model(ones(2, 4)).sum().backward()  # fault
    dist.barrier(side)


@scenario("error deadlock")
def functional_collective_on_one_rank(rank):
    side = dist.new_group(backend="gloo")
    if rank == 0:
        functional.all_reduce(ones(2), "sum", dist.group.WORLD).tolist()  # fault
    dist.barrier(side)


@scenario("error deadlock")
def sharded_tensor_gathered_on_one_rank(rank):
    from torch.distributed.tensor import Shard, distribute_tensor

    sharded = distribute_tensor(ones(4, 2), init_device_mesh("cuda", (2,)), [Shard(0)])
    if rank == 0:
        sharded.full_tensor()  # fault


@scenario("error deadlock", ranks=3)
def ring_of_receivers(rank):
    dist.recv(ones(2), (rank - 1) % 3)  # fault
    dist.send(ones(2), (rank + 1) % 3)


@scenario("error deadlock")
def future_that_one_rank_awaits(rank):
    if rank == 0:
        dist.all_reduce(ones(2), async_op=True).get_future().wait()  # fault


@scenario("error deadlock")
def group_made_by_one_rank(rank):
    if rank == 0:
        dist.new_group([0, 1])  # fault
    dist.barrier()


@scenario("error deadlock", connects=False)
def world_that_one_rank_never_joins(rank):
    if rank == 0:
        dist.init_process_group("nccl")  # fault


@scenario("error deadlock", connects=False)
def world_larger_than_the_launch(rank):
    dist.init_process_group("nccl", rank=rank, world_size=3)  # fault


@scenario("error deadlock")
def uneven_batches_under_a_communication_hook(rank):
    side, model = dist.new_group(backend="gloo"), DistributedDataParallel(network())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if rank == 0:
        model(ones(2, 4)).sum().backward()  # fault
    dist.barrier(side)


@scenario("error deadlock")
def collective_that_nobody_awaits_or_joins(rank):
    dist.all_reduce(ones(2))
    if rank == 0:
        dist.all_reduce(ones(2), async_op=True)  # fault


@scenario("error deadlock")
def receivers_with_idle_threads(rank):
    with ThreadPoolExecutor() as pool:
        pool.submit(int).result()
        dist.irecv(ones(2), 1 - rank).wait(timedelta(minutes=10))  # fault


@scenario("error deadlock")
def rank_that_cleans_up_and_exits_after_an_exception(rank):
    try:
        dist.all_reduce(ones(2) * (1 / rank))  # fault
    except ZeroDivisionError:
        dist.destroy_process_group()


@scenario()
def power_sgd_hook(rank):
    model = DistributedDataParallel(nn.Linear(4, 32).cuda())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        step(model, optimizer)


@scenario()
def asynchronous_calls_in_two_groups(rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:  # a first collective connects its ranks
        dist.all_reduce(ones(2), group=group)
    works = [dist.all_reduce(ones(2), group=groups[i], async_op=True) for i in (rank, 1 - rank)]
    for work in works:
        work.wait()


@scenario()
def uneven_gather_and_all_to_all(rank):
    dist.all_gather([ones(1), ones(2)], ones(1 + rank))
    dist.all_to_all_single(ones(2 + 4 * rank), ones(4), [1 + 2 * rank] * 2, [1, 3])


@scenario()
def slow_rank(rank):
    time.sleep(2 * rank)
    dist.barrier()


@scenario()
def thread_that_answers_the_other_ranks_main_thread(rank):
    groups = [dist.new_group(backend="gloo") for _ in range(2)]
    thread = threading.Timer(0.5, dist.barrier, [groups[1 - rank]])
    thread.start()
    dist.barrier(groups[rank])
    thread.join()


@scenario(ranks=3)
def messages_from_any_rank(rank):
    group = dist.new_group(backend="gloo")
    for _ in range(3):
        if rank == 0:
            senders = [dist.recv(torch.ones(2), group=group) for _ in range(2)]
            for sender in senders:
                dist.send(torch.ones(3), sender, group)
        else:
            dist.send(torch.ones(2), 0, group)
            dist.recv(torch.ones(3), 0, group)


@scenario()
def second_world(rank):
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("nccl", f"file://{Path('store').resolve()}", rank=rank, world_size=2)
    dist.all_reduce(ones(2))


@scenario()
def monitored_barrier_that_is_meant_to_fail(rank):
    group = dist.new_group(backend="gloo")
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            dist.monitored_barrier(group, timedelta(seconds=0.3))
    dist.barrier()


@scenario("error collective")
def message_to_a_rank_that_does_not_exist(rank):
    dist.isend(ones(1), rank + 1)  # fault
    dist.barrier()


@scenario("error collective")
def gather_into_outputs_of_another_size(rank):
    dist.all_gather([ones(3), ones(3)], ones(4))  # fault


@scenario()
def rows_of_a_parameter_updated_and_gathered(rank):
    weight = nn.Parameter(ones(2, 3))
    with torch.no_grad():
        row = weight[rank].add_(rank)
        dist.all_gather_into_tensor(weight, row)
    assert weight[:, 0].tolist() == [1, 2]


if __name__ == "__main__":
    run_scenario(globals())
