"""Tells the monitor which collectives a rank issues, and which of them it waits for."""

import itertools
import os
import re
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...places import Place, owner, stack, user_line, user_lines
from ...simulator.collectives.distributed import nccl_groups
from ...simulator.collectives.works import work_of
from ...simulator.events import (
    CollectiveIssued,
    CollectiveStarts,
    StillConnecting,
    TensorAwaited,
    WorldConnects,
)
from ...simulator.functions.gradients import in_backward
from ...simulator.placement import storage_notes, tensors_in
from ...simulator.simulation import CPU
from ...watching.hooks import around
from ...watching.link import link
from .collectives import Call, describe, group_ranks

# DDP's C++ code issues collectives from these files, and waits for them out of our sight.
DDP_FILES = (
    os.path.join("nn", "parallel", "distributed.py"),
    os.path.join("distributed", "utils.py"),
)
DDP_BACKWARD_FILES = (os.path.join("autograd", "graph.py"), os.path.join("autograd", "__init__.py"))
NEEDS_EVERY_RANK = re.compile(
    r"state|save|load|full_|^(evaluate|validate|test|predict|compute|log)$"
)
LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
LONG_TIMEOUT = timedelta(minutes=1)  # with a shorter one, the script expects to handle a failure


class RankWaits(NamedTuple):
    """The rank blocks on a collective."""

    call_id: int | None  # None if the wait has failed
    stack: list[Place]


def _collective_function() -> str:
    """The function that the script has called, if it is a library's that needs every rank."""
    name = ""
    for frame, _ in stack():
        if (whose := owner(frame.f_code.co_filename)) == "user":
            break
        name = frame.f_code.co_name if whose in ("torch", "library") else name
    return name if NEEDS_EVERY_RANK.search(name) else ""


class _Latest(threading.local):
    """A thread's latest collective."""

    call_id: int | None = None


class CollectiveProbe:
    def __init__(self) -> None:
        self.call_ids = itertools.count()
        self.works: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.latest = _Latest()
        self.synced_logs: frozenset[Place] = frozenset()

    @around(*(f"{name}.core.module:LightningModule.log" for name in LIGHTNING))
    def log(self, original: Callable, /, *args: Any, **options: Any) -> None:
        if options.get("sync_dist") and not options.get("rank_zero_only"):
            self.synced_logs |= {user_line()}
        original(*args, **options)

    def on_world(self, event: WorldConnects) -> None:
        self._connect("init_process_group", f"with world_size={event.size}", "world", link.ranks)

    @around("torch.distributed.distributed_c10d:_new_process_group_helper")
    def make_group(
        self, original: Callable, size: int, rank: Any, ranks: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if link.rank in ranks:  # `ranks` is empty for the default group
            name = args[2] if args[2:] else kwargs["group_name"]
            self._connect("new_group", f"of ranks {list(ranks)}", f"group {name}", tuple(ranks))
        return original(size, rank, ranks, *args, **kwargs)

    def on_collective(self, event: CollectiveStarts) -> None:
        operation, ranks = event.call, group_ranks(event.group)
        self.latest.call_id = None
        if link.rank is None or len(ranks) < 2:
            return
        call = describe(next(self.call_ids), operation, event.group, ranks)
        call = call._replace(
            is_nccl=event.group in nccl_groups and event.device != CPU, synced_logs=self.synced_logs
        )
        files = (frame.f_code.co_filename for frame, _ in stack())
        called_from = next((file for file in files if owner(file) != "devicesafe"), "")
        is_from_ddp = called_from.endswith(DDP_FILES)
        if in_backward() and called_from.endswith(DDP_BACKWARD_FILES):
            call = call._replace(remark="(DDP's gradients)")
            self._wait_after_backward(call.call_id)
        elif is_from_ddp:
            call = call._replace(remark="(inside DDP)")
        elif name := _collective_function():
            call = call._replace(remark=f"(for {name})", within=name)
        self._report(call)
        self.latest.call_id = call.call_id
        limit = operation.argument("timeout") if call.name == "monitored_barrier" else 0
        if event.blocks or is_from_ddp or timedelta(milliseconds=limit) >= LONG_TIMEOUT:
            self._wait(call.call_id)
        for tensor in tensors_in(operation.args[:1]):  # a functional collective waits on these
            storage_notes(tensor)["_call_id"] = call.call_id

    def on_issued(self, event: CollectiveIssued) -> None:
        if event.result is not None and self.latest.call_id is not None:
            self.works[work_of(event.result)] = self.latest.call_id

    def on_awaited(self, event: TensorAwaited) -> None:
        if (call_id := storage_notes(event.tensor).pop("_call_id", None)) is not None:
            self._wait(call_id)

    def on_connecting(self, event: StillConnecting) -> None:
        self._report(link.status())

    @around("torch.distributed:Work.get_future", "torch._C:Future.then")
    def make_future(self, original: Callable, source: Any, *args: Any) -> Any:
        future = original(source, *args)
        if (call_id := self.works.get(source)) is not None:
            self.works[future] = call_id
            if in_backward() and isinstance(source, dist.Work):  # in a communication hook of DDP's
                self._wait_after_backward(call_id)
        return future

    @around("torch.distributed:Work.wait", "torch._C:Future.wait")
    def wait(self, original: Callable, work: Any, *args: Any, **kwargs: Any) -> Any:
        call_id = self.works.pop(work, None)
        limit = (*args, *kwargs.values(), None)[0]
        has_short_timeout = isinstance(limit, timedelta) and timedelta() < limit < LONG_TIMEOUT
        if call_id is not None and not has_short_timeout:
            self._wait(call_id)
        try:
            return original(work, *args, **kwargs)
        except RuntimeError:
            link.send(RankWaits(None, []))
            raise

    def _connect(self, name: str, detail: str, channel: str, ranks: tuple[int, ...]) -> None:
        if len(ranks) > 1:
            call_id, lines = next(self.call_ids), user_lines(stack())
            self._report(Call(call_id, (channel,), ranks, name, detail, lines, connects=True))
            self._wait(call_id)

    def _wait(self, call_id: int) -> None:
        if threading.current_thread() is threading.main_thread():  # else it does not block
            link.send(RankWaits(call_id, user_lines(stack())))

    def _wait_after_backward(self, call_id: int) -> None:
        """Reports the wait at the end of backward, just before DDP waits for its all-reduces."""
        torch.autograd.Variable._execution_engine.queue_callback(lambda: self._wait(call_id))

    def _report(self, message: object) -> None:
        if not link.send(message, wait=True):
            raise dist.DistNetworkError("devicesafe has ended the other ranks: see its report")
