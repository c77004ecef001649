"""Asynchronous work must behave as NCCL's does: its futures, callbacks, polling and timeouts."""

import queue
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from scenario_parts import network, ones, run_scenario, scenario


@scenario()
def every_collective_has_a_future(rank):
    def awaited(work):
        values = [tensor.tolist() for tensor in work.get_future().wait()]
        assert work.is_completed() and work.wait(timedelta(seconds=5))
        return values

    later, other = {"async_op": True}, 1 - rank
    assert awaited(dist.reduce_scatter_tensor(ones(1), ones(2), **later)) == [[2]]
    assert awaited(dist.reduce_scatter(ones(1), [ones(1), ones(1)], **later)) == [[2]]
    assert awaited(dist.all_gather_into_tensor(ones(2), ones(1) * rank, **later)) == [[0, 1]]
    assert awaited(dist.all_to_all_single(ones(2), ones(2) * rank, **later)) == [[0, 1]]
    message = dist.irecv(ones(1), other) if rank else dist.isend(ones(1) * 7, other)
    assert awaited(message) == [[7]]


@scenario()
def work_is_polled_and_awaited_twice(rank):
    part, received = ones(1), ones(1)
    scatter = dist.reduce_scatter_tensor(part, ones(2), async_op=True)
    message = dist.irecv(received, 0) if rank else dist.isend(ones(1) * 7, 1)
    while not (scatter.is_completed() and message.is_completed()):
        time.sleep(0.01)
    part *= 10
    assert all(work.wait() for work in (scatter, message, scatter, message))
    assert (part.item(), received.item()) == (20, 7 if rank else 1)


@scenario()
def future_is_read_at_once_or_in_a_callback(rank):
    time.sleep(0.3 * rank)
    seen = queue.SimpleQueue()
    future = dist.all_reduce(ones(1), async_op=True).get_future()
    future.add_done_callback(lambda done: seen.put(done.value()[0] + ones(1)))
    assert (future.value()[0].item(), seen.get(timeout=10).item()) == (2, 3)
    with torch.inference_mode():
        work = dist.reduce_scatter_tensor(ones(1), ones(2), async_op=True)
        assert work.get_future().value()[0].item() == 2


@scenario()
def polled_work_keeps_its_timeout(rank):
    dist.all_reduce(ones(1))
    time.sleep(1.5 * rank)
    work, timed_out = dist.all_gather([ones(1), ones(1)], ones(1), async_op=True), False
    work.is_completed()
    try:
        work.wait(timedelta(seconds=5 if rank else 0.1))
    except RuntimeError:
        timed_out = work.wait()
    assert timed_out == (rank == 0)


@scenario("error deadlock")
def future_of_a_message_that_is_never_sent(rank):
    dist.all_reduce(ones(1))
    dist.irecv(ones(1), 1 - rank).get_future().wait()  # fault


@scenario()
def ddp_outlives_its_group_while_gloo_needs_python(rank):
    model, arrived = DistributedDataParallel(network()), threading.Event()
    time.sleep(0.2 * rank)  # so that rank 0's callback runs on gloo's thread
    future = dist.all_reduce(ones(1), async_op=True).get_future()
    future.then(lambda _: (arrived.set(), time.sleep(0.3)))
    arrived.wait()
    dist.destroy_process_group()
    del model


if __name__ == "__main__":
    run_scenario(globals())
