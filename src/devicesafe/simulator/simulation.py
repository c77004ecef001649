"""The state of a simulation: its GPUs, and what each thread is doing with them."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..errors import DeviceError
from ..places import torch_caller
from .accounts import Account
from .events import GpuUsed, stream

CPU = -1
VISIBLE = "CUDA_VISIBLE_DEVICES"


class GuessedDevice(int):
    """A provisional device index, for a tensor that C++ created.

    Its first use decides the device.
    """


def is_known(index: int) -> bool:
    """Whether a device index is certain, and not a GuessedDevice."""
    return type(index) is int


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
    memory: int | None = None  # each GPU's, in bytes. None is no limit
    on_mix: Callable[[DeviceError], None] | None = None  # called in place of raising
    replicas_in_turn: bool = True
    shapes_only: bool = False  # large tensors get no values
    autocasts: bool = True  # without it, autocast casts to float32
    host: Account = field(default_factory=lambda: Account(CPU, None))  # of tensors without values
    pid: int | None = None  # the process that first used a GPU
    sync_debug_mode: int = 0
    generators: list[torch._C.Generator] = field(default_factory=list)
    accounts: dict[int, Account] = field(default_factory=dict)
    # CUDA_VISIBLE_DEVICES from before the simulation. It is about real GPUs, so it is ignored.
    outer_visible: str | None = field(default_factory=lambda: os.environ.get(VISIBLE))
    fixed_visible: list[int] | None = None

    def visible(self, fix: bool = True) -> list[int]:
        """The GPUs that this process sees. CUDA reads CUDA_VISIBLE_DEVICES once, when it starts."""
        if self.fixed_visible is not None:
            return self.fixed_visible
        gpus = list(range(self.count))
        if os.environ.get(VISIBLE) not in (None, self.outer_visible):
            asked, gpus = torch.cuda._parse_visible_devices(), []
            while len(gpus) < len(asked) and asked[len(gpus)] in range(self.count):
                gpus.append(int(asked[len(gpus)]))
        if fix:
            self.fixed_visible = gpus
        return gpus

    def account(self, index: int) -> Account:
        if index not in self.accounts:
            self.accounts[index] = Account(int(index), self.memory)
        return self.accounts[index]

    def use(self, index: int) -> Account:
        """Returns a GPU's memory account, and emits GpuUsed where CUDA would create a context."""
        account = self.account(index)
        if not account.in_use and is_known(index):
            account.in_use, gpus = True, self.visible(fix=False)
            stream.emit(GpuUsed(gpus[index] if index < len(gpus) else index, account))
        return account


class _Thread(threading.local):
    current = 0  # torch.cuda.current_device()
    call_device: int | None = None  # the device of the running torch call and its temporaries
    destination: int | None = None  # the device of the copy in progress
    last_device = CPU  # the device of the latest op
    hides_synchronisation = False  # in CPU code that reads values where the CUDA code would not
    in_lazy_call = False  # in a call that CUDA would put off until it starts, such as seeding
    shows_real_devices = False  # in torch's own code, which must be told a storage's real device
    handover: contextlib.ExitStack | None = None  # set while an op is passed to a tensor subclass
    in_16_bit_fft = False  # in a 16-bit Fourier transform
    loads_data = False  # in a DataLoader's call of its dataset
    maps_a_file = False  # in torch.load(mmap=True), whose tensors take no RAM of their own


simulations: list[Simulation] = []  # the innermost block is last
thread = _Thread()


class temporarily:
    """Sets an attribute for the duration of the block. A generator would slow every op."""

    __slots__ = ("before", "name", "target", "value")

    def __init__(self, target: object, name: str, value: object) -> None:
        self.target, self.name, self.value = target, name, value

    def __enter__(self) -> None:
        self.before = getattr(self.target, self.name)
        setattr(self.target, self.name, self.value)

    def __exit__(self, *exception: object) -> None:
        setattr(self.target, self.name, self.before)


def start_cuda() -> None:
    """Simulates torch.cuda's lazy initialization, which a device mesh and others ask about."""
    if not thread.in_lazy_call:
        start_driver()
        torch.cuda._initialized = True


def start_driver() -> None:
    """Simulates a process's first use of CUDA, from Python or C++. It fails after a fork."""
    simulation = simulations[-1]
    if simulation.pid == os.getpid():
        return
    if simulation.pid:
        raise DeviceError(
            "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
            "you must use the 'spawn' start method",
            "fork",
        )
    if not simulation.visible():
        raise DeviceError("No CUDA GPUs are available")
    simulation.pid = os.getpid()


def device_name(index: int) -> str:
    return "cpu" if index == CPU else f"cuda:{int(index)}"


def device_index(device: Any) -> int | None:
    """CPU or a GPU's index; None for a device that is not simulated, such as meta."""
    if not isinstance(device, int):
        device = torch.device(device)
        if device.type != "cuda":
            return CPU if device.type == "cpu" else None
        device = thread.current if device.index is None else device.index
    return gpu_index(device)


def gpu_index(index: int) -> int:
    start_cuda()
    if not 0 <= index < len(simulations[-1].visible()):
        raise DeviceError(f"CUDA error: invalid device ordinal {index}")
    return index


def synchronise(op: str) -> None:
    """Records, warns or raises at a point where the host would wait for a GPU."""
    if thread.hides_synchronisation:
        return
    for simulation in simulations:
        if simulation.record:
            simulation.synchronisations.append(Synchronisation(*torch_caller(), op))
    if simulations[-1].sync_debug_mode == 2:
        raise DeviceError("called a synchronizing CUDA operation")
    if simulations[-1].sync_debug_mode == 1:
        warnings.warn_explicit(
            "called a synchronizing CUDA operation", UserWarning, *torch_caller()
        )
