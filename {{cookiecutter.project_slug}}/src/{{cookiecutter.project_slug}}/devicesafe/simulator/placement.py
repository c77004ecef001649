"""Where each tensor pretends to be.

Every tensor is a real CPU tensor, so kernels and autograd see only the CPU. Its storage carries
the index of a virtual GPU, which is why views and `parameter.data = ...` need no extra work.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import DeviceError
from ..places import caller

CPU = -1
TAG = "_virtual_gpu"


class Guess(int):
    """The tag of a tensor that C++ made with no hint of a device. Its first use settles it."""


class Synchronisation(NamedTuple):
    """A point where the host would have waited for a GPU."""

    file: str
    line: int
    op: str


@dataclass
class Simulation:
    """The state of one `virtual_gpus` block."""

    count: int = 0
    record: bool = False
    synchronisations: list[Synchronisation] = field(default_factory=list)
    # The checker's ways in. `observer` gets each op's name, inputs, outputs and written tensors.
    observer: Callable[[str, list[Tensor], list[Tensor], list[Tensor]], None] | None = None
    on_mix: Callable[[DeviceError], None] | None = None  # called in place of raising
    replicas_in_turn: bool = True
    pid: int | None = None  # the process that first used a GPU


class _Thread(threading.local):
    current = 0  # torch.cuda.current_device()
    ambient: int | None = None  # the device of the torch call in progress, and of its temporaries
    last = CPU  # the device of the latest op
    quiet = False  # in CPU code that reads values where the CUDA code would not


simulations: list[Simulation] = []  # the innermost block is last
thread = _Thread()


@contextlib.contextmanager
def setting(target: object, name: str, value: object) -> Iterator[None]:
    before = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, before)


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def holder(tensor: Tensor) -> object:
    """The object that carries a tensor's tag. torch keeps it alive as long as the memory."""
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        if tensor.layout is not torch.strided:
            if tensor.is_mkldnn or tensor.is_nested:
                return tensor
            with torch._C._DisableTorchDispatch():
                tensor = tensor._values() if tensor.is_sparse else tensor.detach().values()
        return tensor.untyped_storage()


def where(tensor: Tensor) -> int:
    return getattr(holder(tensor), TAG, CPU)


def tag(tensor: Tensor, index: int) -> Tensor:
    setattr(holder(tensor), TAG, index)
    return tensor


def device_name(index: int) -> str:
    return "cpu" if index == CPU else f"cuda:{int(index)}"


def device_index(device: Any) -> int | None:
    """CPU or a GPU's index; None for a device that is not simulated, such as meta."""
    if not isinstance(device, int):
        device = torch.device(device)
        if device.type != "cuda":
            return CPU if device.type == "cpu" else None
        device = thread.current if device.index is None else device.index
    simulation = simulations[-1]
    if not 0 <= device < simulation.count:
        raise DeviceError(f"CUDA error: invalid device ordinal {device}")
    simulation.pid = simulation.pid or os.getpid()
    if simulation.pid != os.getpid():
        raise DeviceError("Cannot re-initialize CUDA in forked subprocess")
    return device


def synchronise(op: str) -> None:
    recording = [simulation for simulation in simulations if simulation.record]
    if recording and not thread.quiet:
        for simulation in recording:
            simulation.synchronisations.append(Synchronisation(*caller(), op))


def send_gradient_home(tensor: Tensor, home: int) -> Tensor:
    """Autograd believes that nothing moved, so the gradient's way back is our job."""

    def hook(gradients: tuple, _: tuple) -> tuple:
        return tuple(g if g is None else move(g, home) for g in gradients)

    if tensor.grad_fn is not None:
        tensor.grad_fn.register_hook(hook)
    return tensor


def move(
    tensor: Tensor, index: int, copy: bool = False, non_blocking: bool = False, **changes: Any
) -> Tensor:
    home = where(tensor)
    moved = tensor.to(copy=copy or home != index, **changes)
    if home == index:
        return moved
    if CPU in (home, index) and not non_blocking:
        synchronise(f"copy to {device_name(index)}")
    return send_gradient_home(tag(moved, int(index)), home)
