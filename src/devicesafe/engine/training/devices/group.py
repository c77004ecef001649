"""Sets up the process group, and offers the collectives that the engine itself needs."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ....failures import Failure, HungUp, InputError, Interrupted, Terminated
from .layout import Layout
from .network import INTERFACE_REMEDY, refuse_loopback

GLOO_ERRORS = r"gloo[/\\]transport|pair closure"  # gloo raises plain RuntimeErrors


class LostContact(Failure):
    """Another rank has failed or hangs."""


@dataclass
class Group:
    """Collectives over gloo on the CPU, which never wait for a GPU. One process skips them."""

    handle: Any = None
    size: int = 1
    timeout: timedelta | None = None

    def barrier(self) -> None:
        self.any([False])

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduces a copy of the tensor."""
        if self.handle:
            tensor = tensor.clone()
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def any(self, flags: list[bool]) -> list[bool]:
        """Returns, for each flag, whether any rank has set it."""
        return self.start_any(flags)()

    def start_any(self, flags: list[bool]) -> Callable[[], list[bool]]:
        """Starts `any` in the background. Returns a function that waits for it, if needed."""
        if not (self.handle and flags):
            return lambda: flags
        # An all-gather takes half as many hops as gloo's all-reduce, and this runs in every step.
        table = torch.empty(self.size, len(flags), dtype=torch.bool)
        work = dist.all_gather(list(table), torch.tensor(flags), self.handle, async_op=True)

        def wait() -> list[bool]:
            work.wait()
            return table.any(0).tolist()

        return wait

    def broadcast(self, value: Any) -> Any:
        """Returns rank 0's value on every rank."""
        objects = [value]
        if self.handle:
            dist.broadcast_object_list(objects, group=self.handle)
        return objects[0]

    def broadcast_or_raise(self, value: Any) -> Any:
        """Like `broadcast`, but every rank raises the value if it is an InputError."""
        if isinstance(value := self.broadcast(value), InputError):
            raise value
        return value

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, in rank order. Tensors in them arrive on the CPU."""
        values = [value] * self.size
        if self.handle:
            dist.all_gather_object(
                values, tree_map_only(Tensor, lambda t: t.cpu(), value), self.handle
            )
        return values


@contextlib.contextmanager
def process_group(layout: Layout, seconds: int, backend: str | None = None) -> Iterator[Group]:
    """Initialises torch.distributed for the block, and reports a lost rank as `LostContact`.

    `seconds` is the timeout of every collective. The default backend is NCCL on GPUs, and gloo on
    CPUs or where torch has no NCCL, as on Windows.
    """
    if not layout.distributed:
        yield Group()
        return
    cuda, timeout = layout.accelerator == "cuda", timedelta(seconds=seconds)
    backend = backend or ("nccl" if cuda and dist.is_nccl_available() else "gloo")
    membership: dict[str, Any] = {
        "rank": layout.rank,
        "world_size": layout.processes,
        "timeout": timeout,
    }
    if cuda:
        torch.cuda.set_device(layout.device)
    group = None
    try:
        store, _, _ = next(dist.rendezvous(os.environ.get("RENDEZVOUS", "env://"), **membership))
        store.set_timeout(timeout)
        store = dist.PrefixStore(_agree_on_attempt(store, layout, seconds), store)
        if layout.nodes > 1:
            refuse_loopback(store, layout)
        device = layout.device if "nccl" in backend else None
        dist.init_process_group(backend, store=store, device_id=device, **membership)
        group = Group(dist.new_group(backend="gloo", timeout=timeout), layout.processes, timeout)
        yield group
    except (HungUp, Interrupted, Terminated):  # all ranks stop together
        # A launcher kills the others once one exits, and rank 0's loggers may still be closing.
        with contextlib.suppress(RuntimeError):
            if group:
                dist.barrier(group.handle)
        dist.destroy_process_group()
        raise
    except InputError:
        if dist.is_initialized() and not cuda:  # so that Python code can train again
            dist.destroy_process_group()
        raise
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and not re.search(GLOO_ERRORS, str(error)):
            raise
        reason = str(error).partition("\n")[0]
        if group is None and re.search(GLOO_ERRORS, reason):
            raise LostContact(
                f"rank {layout.rank} cannot connect to the others: {reason}. {INTERFACE_REMEDY}"
            ) from None
        raise LostContact(
            f"rank {layout.rank} lost contact with another rank, which has failed or did not "
            f"answer within trainer.timeout={seconds} seconds: {reason}"
        ) from None
    dist.destroy_process_group()  # not after a failure: NCCL would wait for the missing rank


def _agree_on_attempt(store: dist.Store, layout: Layout, seconds: int) -> str:
    """Agrees on a key prefix for this start, as torchrun's store keeps the keys of earlier ones.

    torchrun's restart count cannot serve, because it differs between nodes. So rank 0 numbers the
    attempt. Each other rank posts a random ticket, and rank 0 stores the number under it.
    """
    if layout.rank == 0:
        attempt = str(store.add("attempt", 1))
        for rank in range(1, layout.processes):
            store.set(store.get(f"ticket/{attempt}/{rank}").decode(), attempt)
        return attempt
    ticket, deadline = uuid.uuid4().hex, time.monotonic() + seconds
    while not store.check([ticket]):
        if time.monotonic() > deadline:
            raise dist.DistError("rank 0 did not arrive")
        store.set(f"ticket/{store.add('attempt', 0)}/{layout.rank}", ticket)
        time.sleep(0.05)
    return store.get(ticket).decode()
