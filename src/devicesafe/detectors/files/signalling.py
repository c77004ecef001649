"""Tells the monitor when ranks signal each other through a store or through multiprocessing."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...places import owner, stack
from ...watching.hooks import around
from ...watching.link import link

STORE_READS = ("get", "multi_get", "wait", "check")
STORE_WRITES = ("set", "multi_set", "add", "append", "compare_set")
LOCKS = ("Barrier.wait", "Event.wait", "Event.set", "SemLock.__enter__", "SemLock.__exit__")
QUEUES = ("Queue.put", "Queue.get", "JoinableQueue.put", "SimpleQueue.put", "SimpleQueue.get")


class Synchronizes(NamedTuple):
    """The rank uses a lock, a queue or a store's key, which orders it after earlier users."""

    name: str


class SignallingProbe:
    @around(*(f"torch.distributed:Store.{name}" for name in STORE_READS + STORE_WRITES))
    def use_store(self, original: Callable, store: Any, *args: Any, **kwargs: Any) -> Any:
        keys = (*args, *kwargs.values())[0]
        with _synchronizing([keys] if isinstance(keys, str | bytes) else keys):
            return original(store, *args, **kwargs)

    @around(
        *(f"multiprocessing.synchronize:{name}" for name in LOCKS),
        *(f"multiprocessing.queues:{name}" for name in QUEUES),
    )
    def use_primitive(self, original: Callable, primitive: Any, *args: Any, **kwargs: Any) -> Any:
        with _synchronizing([type(primitive).__name__]):
            return original(primitive, *args, **kwargs)


@contextlib.contextmanager
def _synchronizing(names: Sequence[object]) -> Iterator[None]:
    """Reports before the call, for the ranks that it wakes, and after, for those it waited for."""
    owners = (owner(frame.f_code.co_filename) for frame, _ in stack())
    callers = (whose for whose in owners if whose not in ("python", "devicesafe"))
    if link.rank is None or next(callers, "torch") == "torch":
        names = []  # such as a DataLoader's queues
    for name in names:
        link.send(Synchronizes(f"key {name}"), wait=True)
    yield
    for name in names:
        link.send(Synchronizes(f"key {name}"), wait=True)
