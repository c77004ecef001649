"""Tells the monitor which collectives a rank issues, and which of them it waits for."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..places import Place, owner, stack, user_lines
from ..simulator import gloo
from ..simulator.events import (
    CollectiveIssued,
    CollectiveStarts,
    OpRan,
    TensorAwaited,
    WorldConnects,
)
from ..simulator.operation import Operation
from ..simulator.placement import notes, tensors_in
from ..watching.hooks import around
from ..watching.link import link

NAMES = {  # as torch.distributed has them
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "reduce_scatter": "reduce_scatter",
    "recv": "recv",
}
# The files in which C++ issues collectives for DDP, and waits for them unseen.
DDP_FILES = (
    os.path.join("nn", "parallel", "distributed.py"),
    os.path.join("distributed", "utils.py"),
)
DDP_BACKWARD_FILES = (os.path.join("autograd", "graph.py"), os.path.join("autograd", "__init__.py"))
ANY_RANK = -1


class Call(NamedTuple):
    """One rank's part in a collective. The ranks on a channel must make equal calls, in order."""

    ticket: int  # its number in the process
    channel: tuple
    ranks: tuple[int, ...]
    name: str
    detail: str  # all else that the ranks must agree on
    stack: list[Place]
    remark: str = ""
    connects: bool = False  # it makes a group, so not all of its ranks need have started
    splits: tuple[list[int], list[int]] | None = None  # what all_to_all sends to and gets from each

    def __str__(self) -> str:
        return " ".join(filter(None, (self.name, self.detail, self.remark)))


class Waits(NamedTuple):
    ticket: int | None  # None if it has given up
    stack: list[Place]


def public_name(call: Operation) -> str:
    name = call.name.lstrip("_")
    return next((NAMES[start] for start in NAMES if name.startswith(start)), name)


def group_ranks(group: Any) -> tuple[int, ...]:
    """Empty for a group that torch.distributed does not know."""
    return tuple(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))


def sent_tensors(call: Operation) -> list[Tensor]:
    has_outputs = call.op._schema.arguments[0].name.startswith("output")
    return list(tensors_in((call.args[has_outputs],)))


class _Latest(threading.local):
    """A thread's latest collective."""

    ticket: int | None = None
    work: Any = None


class CollectiveProbe:
    def __init__(self) -> None:
        self.tickets = itertools.count()
        self.works: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.latest = _Latest()

    def on_world(self, event: WorldConnects) -> None:
        self._connect("init_process_group", "world", link.ranks)

    @around("torch.distributed.distributed_c10d:_new_process_group_helper")
    def make_group(
        self, original: Callable, size: int, rank: Any, ranks: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if link.rank in ranks:  # the default group lists none
            name = args[2] if args[2:] else kwargs["group_name"]
            self._connect("new_group", f"group {name}", tuple(ranks))
        return original(size, rank, ranks, *args, **kwargs)

    def on_collective(self, event: CollectiveStarts) -> None:
        operation, ranks = event.call, group_ranks(event.group)
        self.latest.ticket = None
        if link.rank is None or len(ranks) < 2:
            return
        call = _describe(next(self.tickets), operation, event.group, ranks)
        caller = next(f for f, _ in stack() if owner(f.f_code.co_filename) != "devicesafe")
        file, in_backward = caller.f_code.co_filename, torch._C._current_graph_task_id() != -1
        if in_backward and file.endswith(DDP_BACKWARD_FILES):
            call = call._replace(remark="(DDP's gradients)")
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: self._wait(call.ticket))  # just before DDP's own
        elif file.endswith(DDP_FILES):
            call = call._replace(remark="(inside DDP)")
        link.send(call, wait=True)
        self.latest.ticket = call.ticket
        if event.blocks or file.endswith(DDP_FILES) or _is_patient_barrier(operation):
            self._wait(call.ticket)
        for tensor in tensors_in(operation.args[:1]):  # a functional collective waits on these
            notes(tensor)["_ticket"] = call.ticket

    def on_issued(self, event: CollectiveIssued) -> None:
        boxed = event.result[-1] if isinstance(event.result, tuple) else event.result
        if boxed is not None and self.latest.ticket is not None:
            # While this object lives, torch hands the same one to the caller.
            self.latest.work = dist.Work.unbox(boxed)
            self.works[self.latest.work] = self.latest.ticket

    def on_op(self, event: OpRan) -> None:
        if not event.is_collective:  # the caller has its Work by now
            self.latest.work = None  # it would keep the collective's tensors alive

    def on_awaited(self, event: TensorAwaited) -> None:
        if (ticket := notes(event.tensor).pop("_ticket", None)) is not None:
            self._wait(ticket)

    @around("torch.distributed:Work.get_future")
    def get_future(self, original: Callable, work: Any) -> Any:
        future = original(work)
        if work in self.works:
            self.works[future] = self.works[work]
        return future

    @around("torch.distributed:Work.wait", "torch._C:Future.wait")
    def wait(self, original: Callable, work: Any, *timeout: Any, **named: Any) -> Any:
        ticket, self.latest.work = self.works.pop(work, None), None
        if ticket is not None and not (timeout or named):  # with a timeout it may go on
            self._wait(ticket)
        try:
            return original(work, *timeout, **named)
        except RuntimeError:
            link.send(Waits(None, []))
            raise

    def _connect(self, name: str, channel: str, ranks: tuple[int, ...]) -> None:
        if len(ranks) > 1:
            detail = f"of ranks {list(ranks)}" if name == "new_group" else f"as 1 of {len(ranks)}"
            ticket, lines = next(self.tickets), user_lines(stack())
            link.send(Call(ticket, (channel,), ranks, name, detail, lines, connects=True), True)
            self._wait(ticket)

    def _wait(self, ticket: int) -> None:
        if threading.current_thread() is threading.main_thread():  # else the script goes on
            link.send(Waits(ticket, user_lines(stack())))


def _describe(ticket: int, call: Operation, group: Any, ranks: tuple[int, ...]) -> Call:
    name, lines, channel = public_name(call), user_lines(stack()), (group.group_name,)
    if name in ("send", "recv"):
        peer = call.argument("dst" if name == "send" else "src")
        other = ANY_RANK if peer is None else ranks[peer]
        pair = (ranks[group.rank()], other)[:: 1 if name == "send" else -1]
        remark = f"{'to' if name == 'send' else 'from'} rank {other}"
        channel += (*pair, call.argument("tag"))
        return Call(ticket, channel, pair, name, _amount(call.inputs), lines, remark)
    if "barrier" in name:
        return Call(ticket, channel, ranks, name, "", lines)
    if name == "all_to_all":
        splits = tuple(_splits(call, side, len(ranks)) for side in ("input", "output"))
        dtype = str(call.inputs[0].dtype).removeprefix("torch.")
        return Call(ticket, channel, ranks, name, f"of {dtype}", lines, splits=splits)  # type: ignore[arg-type]

    # An all-gather's parts may differ in size, as long as every rank expects the same ones.
    received = list(tensors_in(call.args[:1]))
    detail = _amount(received if name in ("all_gather", "scatter") else sent_tensors(call))
    if reduction := gloo.reduction(call):
        detail += f" with {reduction}"
    if (root := call.argument("root_rank")) is not None:
        detail += f" {'to' if name in ('reduce', 'gather') else 'from'} rank {ranks[root]}"
    return Call(ticket, channel, ranks, name, detail, lines)


def _amount(tensors: list[Tensor]) -> str:
    sizes = [tensor.numel() for tensor in tensors]
    size = sum(sizes) if len(set(sizes)) == 1 else " + ".join(map(str, sizes))
    return f"of {size} {str(tensors[0].dtype).removeprefix('torch.')}" if tensors else ""


def _splits(call: Operation, side: str, ranks: int) -> list[int]:
    if (tensors := call.argument(f"{side}_tensors")) is not None:
        return [tensor.numel() for tensor in tensors]
    whole, rows = call.argument(side), call.argument(f"{side}_split_sizes")
    row_size = whole.shape[1:].numel()
    return [count * row_size for count in rows] or [whole.numel() // ranks] * ranks


def _is_patient_barrier(call: Operation) -> bool:
    """A monitored barrier with a short timeout is there to fail."""
    return call.name == "monitored_barrier" and call.argument("timeout") >= 60_000
