"""Small distributed programs, each with the finding that it must get. The first argument names one.

`# fault` marks the line that the finding must name. A scenario without a kind is correct.
"""

import contextlib
import os
import pickle
import random
import shutil
import sys
import tempfile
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
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)

SCENARIOS = {}


def scenario(finding=None, ranks=2, connects=True):
    def register(function):
        SCENARIOS[function.__name__] = function, finding, ranks, connects
        return function

    return register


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


# Collectives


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


# GPUs and stray tensors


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


# Replicas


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


# Data


@scenario("warning overlap")
def split_with_each_ranks_seed(rank):
    part, _ = random_split(dataset(), [16, 8])  # fault
    train(DataLoader(part, 4, sampler=DistributedSampler(part)))


@scenario("warning overlap")
def dataset_in_another_order_on_each_rank(rank):
    shuffled = TensorDataset(dataset(48).tensors[0][torch.randperm(48)])
    train(DataLoader(shuffled, 4, sampler=DistributedSampler(shuffled)))  # fault


@scenario("warning skipped_data")
def sampler_for_more_ranks_than_there_are(rank):
    data = dataset(48)
    train(DataLoader(data, 4, sampler=DistributedSampler(data, 4, rank)))  # fault


class Stream(IterableDataset):
    def __iter__(self):
        return iter([(row,) for row in dataset().tensors[0][dist.get_rank() :: 2]])


@scenario("warning overlap")
def stream_that_each_worker_repeats(rank):
    train(DataLoader(Stream(), 4, num_workers=2))  # fault


@scenario("warning overlap")
def same_batches_without_a_loader(rank):
    model = DistributedDataParallel(network())
    for batch in dataset().tensors[0].split(4):
        model(batch.cuda()).sum().backward()  # fault


class Jittered(TensorDataset):
    def __getitem__(self, index):
        return (self.tensors[0][index] + random.random(),)


@scenario("warning same_noise")
def augmentation_from_one_seed(rank):
    random.seed(0)
    data = Jittered(*dataset().tensors)
    train(DataLoader(data, 4, sampler=DistributedSampler(data)))  # fault


@scenario()
def training_set_that_is_padded_and_not_shuffled(rank):
    data = dataset(25)
    train(DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)), epochs=2)


@scenario()
def each_rank_slices_one_global_batch(rank):
    model = DistributedDataParallel(network())
    for (batch,) in DataLoader(dataset(48), 8):
        model(batch[rank::2].cuda()).sum().backward()


class Keys:
    """A dataset with string keys, and a sampler of them whose length must not be asked for."""

    def __getitem__(self, key):
        return (torch.full((4,), float(ord(key))),)

    def __iter__(self):
        return iter(range(dist.get_rank(), 8, 2))

    def __len__(self):
        raise AssertionError


@scenario()
def string_keys_and_a_sampler_without_a_length(rank):
    train(DataLoader(Subset(Keys(), list("abcdefgh")), 2, sampler=Keys()))


# Files


@scenario("error unordered_read")
def reader_that_loses_the_race(rank):
    if rank == 0:
        time.sleep(1)
        Path("vocabulary.txt").write_text("a")
    Path("vocabulary.txt").read_text()  # fault


@scenario("error unordered_read")
def reader_that_wins_the_race(rank):
    time.sleep(rank)
    if rank == 0:
        Path("vocabulary.txt").write_text("a")
    Path("vocabulary.txt").read_text()  # fault


@scenario("warning two_writers")
def folder_made_by_whoever_comes_first(rank):
    time.sleep(rank / 2)
    if not os.path.exists("logs"):
        os.makedirs("logs")  # fault


@scenario()
def folder_made_by_all(rank):
    if not os.path.exists("logs"):
        os.makedirs("logs", exist_ok=True)
    Path("logs/more").mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.mkdir("others")


@scenario()
def temporary_files_and_trees_in_one_folder(rank):
    with tempfile.NamedTemporaryFile(dir="."):
        os.makedirs(f"rank{rank}/logs")
    os.makedirs("logs", exist_ok=True)
    shutil.rmtree(shutil.copytree(f"rank{rank}", f"copy{rank}"))
    assert pickle.loads(pickle.dumps(os.stat)) is os.stat


@scenario()
def file_announced_through_a_store(rank):
    store = dist.FileStore("store", 2)
    if rank == 0:
        torch.save(1, "state.pt")
        store.set("saved", "")
    store.wait(["saved"])
    torch.load("state.pt")


@scenario(ranks=3)
def file_handed_along_a_chain(rank):
    if rank == 0:
        Path("note.txt").write_text("a")
    else:
        dist.recv(ones(1), rank - 1)
    if rank == 2:
        Path("note.txt").read_text()
    else:
        dist.send(ones(1), rank + 1)


# Memory


@scenario("warning memory_growth", ranks=1)
def total_that_keeps_every_graph(rank):
    model, total = network(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(8):
        loss = model(ones(5, 4)).sum()
        loss.backward()
        optimizer.step()
        total += loss  # fault


@scenario("warning memory_growth", ranks=1)
def evaluation_that_keeps_every_graph(rank):
    model, total = network().eval(), 0
    for (batch,) in DataLoader(dataset(48), 6):
        total += model(batch.cuda()).mean()  # fault


@scenario(ranks=1)
def evaluation_that_keeps_its_predictions(rank):
    model = network().eval()
    with torch.no_grad():
        torch.cat([model(batch.cuda()) for (batch,) in DataLoader(dataset(48), 6)])


@scenario(ranks=1)
def detached_losses_and_predictions_kept_for_an_epoch(rank):
    model, losses = network(), []
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        predictions = []
        for _ in range(8):
            predictions.append((prediction := model(ones(5, 4))).detach())
            losses.append((loss := prediction.sum()).detach())
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    function, _, _, connects = SCENARIOS[sys.argv[1]]
    own_rank = int(os.environ["RANK"])
    torch.default_generator.manual_seed(own_rank)
    if connects:
        torch.cuda.set_device(own_rank)
        torch.cuda.manual_seed(own_rank)
        dist.init_process_group("nccl")
    function(own_rank)
    if dist.is_initialized():
        dist.destroy_process_group()
