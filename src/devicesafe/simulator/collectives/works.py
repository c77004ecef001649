"""Gives gloo's Work what NCCL's always has: a future, a result, polling, and a second wait."""

import contextlib
import re
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...blame import raise_if_ours
from ...errors import DeviceError, DeviceValueError
from ...internals import original

# gloo's words for arguments that do not fit together, which are wrong with any back end.
MISFIT = re.compile(
    r"(?i)(invalid (tensor size|tensor type|\w+ tensor list)|incorrect \w+ list size"
    r"|split sizes|number of tensor splits|tensor's dim 0).*"
)
_wait, _is_completed, _get_future, _result = (
    original(f"torch.distributed:Work.{name}")
    for name in ("wait", "is_completed", "get_future", "result")
)
_then, _await, _value = (original(f"torch._C:Future.{name}") for name in ("then", "wait", "value"))


@dataclass
class _Pending:
    """What is known of one collective that NCCL would have run."""

    outputs: list[Tensor]
    has_future: bool  # gloo's own future gives the outputs
    is_done: bool = False
    future: Any = None  # ours, once a thread has taken over the waiting


class _Latest(threading.local):
    work: dist.Work | None = None


_pending: weakref.WeakKeyDictionary[dist.Work, _Pending] = weakref.WeakKeyDictionary()
# While a Work's Python object lives, torch hands that same one to the collective's caller.
latest = _Latest()


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """Sorts gloo's errors: most say what gloo cannot do, and nothing about NCCL."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if misfit := MISFIT.search(str(error)):
            kind = DeviceValueError if isinstance(error, ValueError) else DeviceError
            raise kind(misfit[0], "collective") from None
        raise_if_ours(error, "gloo, standing in for NCCL,")
        raise


def work_of(outcome: Any) -> dist.Work:
    """The Work in what one of c10d's ops has returned, alone or after its tensors."""
    latest.work = dist.Work.unbox(outcome[-1] if isinstance(outcome, tuple) else outcome)
    return latest.work


def present_as_nccl(work: dist.Work, outputs: list[Tensor], has_future: bool = False) -> None:
    _pending.setdefault(work, _Pending(outputs, has_future))


def finished(outputs: list[Tensor]) -> Any:
    """A boxed Work for a collective that has already written its outputs."""
    future: Any = torch.futures.Future()
    future.set_result(outputs)
    c10d: Any = torch._C._distributed_c10d
    boxed = c10d._create_work_from_future(future).boxed()
    _pending[work_of(boxed)] = _Pending(outputs, has_future=True, is_done=True)
    return boxed


def giving(work: dist.Work, outputs: list[Tensor]) -> Any:
    """A boxed Work that ends with `work`. Its future gives `outputs`, also to DDP's C++ code."""
    held = [outputs]  # until the end only, since gloo's thread may keep the callback for longer
    future = _then(_get_future(work), lambda done: _value(done) and held.pop())
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future).boxed()


class Batch(dist.Work):
    """One Work for all collectives of a coalesced block, as NCCL returns."""

    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__()
        self.works = works
        known = (_pending[work] for work in works if work in _pending)
        present_as_nccl(self, [tensor for pending in known for tensor in pending.outputs])

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        return all([work.wait(*args, **kwargs) for work in self.works])

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self.works)


def wait(work: dist.Work, timeout: timedelta = timedelta()) -> bool:
    """Waits only once: gloo would hang on a send, and overwrite a reduce-scatter's result."""
    latest.work = None  # it would keep the collective's tensors alive
    if (pending := _pending.get(work)) is None:
        return _wait(work, timeout)
    if not pending.is_done:
        with standing_in():
            _await_within(pending.future, timeout) if pending.future else _wait(work, timeout)
        pending.is_done = True
    return True


def _await_within(future: Any, timeout: timedelta) -> None:
    deadline = time.monotonic() + timeout.total_seconds()
    while timeout and not future.done():  # zero is no limit
        if time.monotonic() > deadline:
            raise dist.DistBackendError(f"Timed out waiting {timeout} for a collective")
        time.sleep(0.005)
    _await(future)


def value(future: Any) -> Any:
    """Waits first, since NCCL's future is complete at once, and leaves the wait to the stream."""
    return _value(future) if future.done() else future.wait()


def block_current_stream(work: dist.Work) -> None:
    work.wait()  # a virtual stream's ops run on the host


def get_future(work: dist.Work) -> Any:
    if (pending := _pending.get(work)) is None or pending.has_future:
        return _get_future(work)

    @torch.inference_mode()  # gloo may copy into tensors that were made in that mode
    def complete(_: object) -> list[Tensor]:
        if isinstance(work, Batch):
            work.wait()
        elif not pending.is_done:
            _wait(work)
        return pending.outputs

    if pending.future is None:
        start: Any = torch.futures.Future()
        pending.future = _then(start, complete)  # so that an error reaches the future too
        threading.Thread(target=start.set_result, args=(None,), daemon=True).start()
    return pending.future


def is_completed(work: dist.Work) -> bool:
    if (pending := _pending.get(work)) is None:
        return _is_completed(work)
    return pending.is_done or get_future(work).done()


def result(work: dist.Work) -> list[Tensor]:
    return _pending[work].outputs if work in _pending else _result(work)


ATTRIBUTES = {
    "wait": wait,
    "block_current_stream": block_current_stream,
    "get_future": get_future,
    "is_completed": is_completed,
    "result": result,
}
