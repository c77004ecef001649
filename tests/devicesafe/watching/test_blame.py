"""What fails in the simulation, in gloo or in a detector is never reported as the user's bug."""

import contextlib
import gc
import signal
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

from devicesafe import CannotSimulate, DeviceError, check, virtual_gpus, watch
from devicesafe.blame import reason_not_simulated
from devicesafe.detectors import training
from devicesafe.detectors.devices import growth
from devicesafe.simulator.collectives import gloo
from devicesafe.simulator.cuda import scratch
from devicesafe.simulator.functions import calls
from running import run


def train_step(model, optimizer):
    batch = torch.ones(8, 4, device="cuda")
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    return weakref.ref(batch)


def train(steps=1):
    model = nn.Linear(4, 1).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    return [train_step(model, optimizer) for _ in range(steps)]


@contextlib.contextmanager
def nccl_alone():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def misuse_torch(*args, **kwargs):
    """Raises the kind of error that users get too."""
    return torch.ones(2) @ torch.ones(3)


@pytest.mark.parametrize(
    ("module", "name", "replacement", "who"),
    [
        (growth, "storage_notes", misuse_torch, "a detector"),
        (training, "batched", misuse_torch, "a detector"),
        (scratch, "count", misuse_torch, "the simulation"),
        (calls, "autocast", None, "the simulation"),
    ],
    ids=["a listener", "a hook", "around an op", "around a function"],
)
def test_our_own_failure_is_no_finding(monkeypatch, module, name, replacement, who):
    monkeypatch.setattr(module, name, replacement)
    with (
        pytest.raises(CannotSimulate, match=f"{who} failed"),
        watch(1) as report,
        torch.autocast("cpu"),
    ):
        train()
    assert report.findings == []


def test_the_checker_does_not_blame_a_module_for_our_failure(monkeypatch):
    monkeypatch.setattr(scratch, "count", misuse_torch)
    with pytest.raises(CannotSimulate, match="the simulation failed"):
        check(lambda: nn.Linear(4, 1), lambda: torch.ones(4, 4))


def test_what_gloo_cannot_do_is_no_finding(monkeypatch):
    with virtual_gpus(1), nccl_alone():
        monkeypatch.setattr(gloo, "_flat", lambda tensor: tensor.to_sparse())
        with pytest.raises(CannotSimulate, match="gloo, standing in for NCCL"):
            dist.all_gather_into_tensor(torch.ones(2).cuda(), torch.ones(2).cuda())


@pytest.mark.parametrize(
    "mistake",
    [
        lambda two, three: dist.all_to_all_single(two, two.clone(), [2], [3]),
        lambda two, three: dist.all_to_all_single(two, three),
        lambda two, three: dist.all_gather([two], three),
        lambda two, three: dist.reduce_scatter(two, [three]),
        lambda two, three: dist.broadcast(two, 1),
    ],
)
def test_arguments_that_do_not_fit_are_the_users_bug_with_any_back_end(mistake):
    with virtual_gpus(1), nccl_alone(), pytest.raises(DeviceError):
        mistake(torch.ones(2).cuda(), torch.ones(3).cuda())


def test_a_message_to_the_rank_itself_is_beyond_gloo():
    with virtual_gpus(1), nccl_alone(), pytest.raises(CannotSimulate, match="to itself"):
        dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(1).cuda(), 0)])


def test_sending_objects_warns_of_nothing():
    source = """
import torch, torch.distributed as dist
from devicesafe import virtual_gpus
with virtual_gpus(1):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.broadcast_object_list([1])
"""
    assert run([sys.executable, "-c", source]).stderr == ""  # torch warns once in a process


def test_a_script_may_end_while_a_collectives_thread_still_needs_python():
    source = """
import threading, time, torch, torch.distributed as dist
from devicesafe import virtual_gpus

def linger(future):
    arrived.set()
    time.sleep(0.02)
    print("let go", flush=True)

arrived = threading.Event()
with virtual_gpus(1):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    x = torch.ones(2**24, device="cuda")  # so large that the callback runs on another thread
    dist.all_gather([x.clone()], x, async_op=True).get_future().then(linger)
    arrived.wait()
"""
    assert run([sys.executable, "-c", source]).stdout == "let go\n"


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda x: x @ x[:1], RuntimeError),
        (lambda x: x[9], IndexError),
        (lambda x: x.to("gpu"), RuntimeError),
        (lambda x: x.sum().backward(), RuntimeError),
        (lambda x: x.missing, AttributeError),
        (lambda x: torch.cuda.default_generators[7], IndexError),
        (lambda x: nn.Linear(3, 3).cuda()(x), RuntimeError),
        (lambda x: nn.Module()(x), NotImplementedError),
        (lambda x: torch.optim.SGD([x.requires_grad_() * 2]), ValueError),
        (lambda x: next(iter(torch.utils.data.DataLoader({"key": x}))), KeyError),
        (lambda x: torch.save(x, "missing/folder.pt"), RuntimeError),
    ],
)
def test_the_users_mistake_keeps_its_exception(mistake, kind):
    with watch(1), pytest.raises(kind) as raised:
        mistake(torch.ones(2, 2, device="cuda"))
    assert reason_not_simulated(raised.value) is None


def test_a_signal_that_interrupts_our_code_keeps_its_exception(monkeypatch):
    def give_up(number, frame):
        raise TimeoutError

    monkeypatch.setattr(scratch, "count", lambda *_: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        with virtual_gpus(1), pytest.raises(TimeoutError):
            torch.ones(1, device="cuda")
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_refusal_in_a_futures_callback_is_recognised():
    with virtual_gpus(1), nccl_alone(), pytest.raises(RuntimeError) as raised:
        future = dist.all_reduce(torch.ones(1).cuda(), async_op=True).get_future()
        future.then(lambda _: torch.cuda.CUDAGraph()).wait()
    assert reason_not_simulated(raised.value) == "virtual GPUs cannot simulate CUDA graphs"


def test_watching_keeps_no_tensor_alive():
    with virtual_gpus(1):
        train(steps=8)
        unwatched_peak = torch.cuda.max_memory_allocated()
    gc.disable()  # a cycle of ours would then hold on to the frames of each step
    try:
        with watch(1) as report:
            assert [batch() for batch in train(steps=8)] == [None] * 8
    finally:
        gc.enable()
    assert (report.findings, report.memory) == ([], {0: unwatched_peak})
