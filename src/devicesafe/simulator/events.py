"""The event stream, through which the simulator tells its listeners what the code does."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..blame import raise_if_ours
from .accounts import Account


class Stream:
    """Calls the listeners' `on_...` methods with each event.

    A method gets the events of the type in the annotation of its `event` argument.
    """

    def __init__(self) -> None:
        self.methods: dict[type, list[Callable]] = {}

    def emit(self, event: object, *context: Any) -> None:
        try:
            for method in self.methods.get(type(event), ()):
                method(event, *context)
        except Exception as error:
            raise_if_ours(error, "a detector")
            raise

    @contextlib.contextmanager
    def listening(self, *listeners: object) -> Iterator[None]:
        before = self.methods
        self.methods = {kind: list(methods) for kind, methods in before.items()}
        for listener in listeners:
            for name in filter(lambda name: name.startswith("on_"), dir(listener)):
                method = getattr(listener, name)
                self.methods.setdefault(method.__annotations__["event"], []).append(method)
        try:
            yield
        finally:
            self.methods = before


stream = Stream()


class OpRan(NamedTuple):
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    written: list[Tensor]  # the tensors changed in place
    device: int | None = None  # the results' device, or None for a foreach op
    is_random: bool = False
    is_collective: bool = False
    call: Any = None  # its Operation, unless it is a foreach op


class DeviceChosen(NamedTuple):
    """`.to(device)` or the like has returned this tensor, whether or not it had to move."""

    tensor: Tensor


class ValuesRead(NamedTuple):
    """The script takes a tensor's values into a list or an array, for which no op runs."""

    tensor: Tensor


class ValueAssumed(NamedTuple):
    """The script reads a value that is missing, or gets a shape that depends on one."""

    what: str


class GpuUsed(NamedTuple):
    """The process uses a GPU for the first time, which on CUDA takes memory there."""

    gpu: int  # its index in the machine, whatever CUDA_VISIBLE_DEVICES says
    account: Account


class BackwardStarts(NamedTuple):
    roots: Sequence[Any]
    accumulates: bool  # into `.grad`, unlike autograd.grad


class CollectiveStarts(NamedTuple):
    """A collective, a send or a recv is about to run."""

    call: Any  # an Operation
    group: Any
    device: int
    blocks: bool  # NCCL's first collective in a group waits for all ranks, to connect them


class CollectiveIssued(NamedTuple):
    result: Any  # it holds the Work, if the op has one


class StillConnecting(NamedTuple):
    """A group's first collective is still waiting for the other ranks. A listener may raise."""


class TensorAwaited(NamedTuple):
    """The process is about to wait for the result of a functional collective."""

    tensor: Tensor


class WorldConnects(NamedTuple):
    """init_process_group is about to wait for the other ranks."""

    rank: int
    size: int
    rendezvous: str
