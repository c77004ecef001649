"""Stand-ins for torch.cuda and torch.accelerator."""

import collections
import contextlib
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ..errors import unsupported
from .placement import CPU, TAG, device_index, device_name, move, simulations, synchronise, thread

MEMORY = 16 * 2**30
CARD = SimpleNamespace(
    name="Virtual GPU", major=8, minor=0, total_memory=MEMORY, multi_processor_count=1
)
LEGACY_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Byte", "Bool")


def returns(value: object) -> Callable:
    return lambda *args, **kwargs: value


def refuses(what: str) -> Callable:
    return lambda *args, **kwargs: unsupported(what)


class Stream(contextlib.nullcontext):
    """Every op has finished when it returns, so there is never anything to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    wait_stream = wait_event = wait = returns(None)
    is_capturing = returns(False)
    query = returns(True)

    def record_event(self, event: Any = None) -> Any:
        return event or Event()

    def synchronize(self) -> None:
        synchronise("synchronize")


class Event(Stream):
    seconds = 0.0

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end.seconds - self.seconds)


class CUDAGraph:  # a class, because libraries use it in type annotations
    __init__ = refuses("CUDA graphs")


class CurrentDevice:
    """torch.cuda.device. As there, None and the CPU's index leave the current device alone."""

    def __init__(self, device: Any) -> None:
        self.idx = CPU if device in (None, CPU) else device_index(device)

    def __enter__(self) -> None:
        self.before = thread.current
        if self.idx is not None and self.idx != CPU:
            thread.current = self.idx

    def __exit__(self, *exception: object) -> None:
        thread.current = self.before


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    """A CPU generator that reports the device it was asked for."""

    def __new__(cls, device: Any = "cpu") -> "Generator":
        generator = super().__new__(cls)
        vars(generator)["device"] = torch.device(device)
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass

    device = property(lambda self: vars(self)["device"])  # type: ignore[assignment]


def _set_device(device: Any) -> None:
    CurrentDevice(device).__enter__()


def _legacy_type(name: str) -> type:
    """torch.cuda.FloatTensor or one of its siblings."""

    class Kind(type):
        def __call__(cls, *args: Any) -> torch.Tensor:
            on_cpu = [a.cpu() if isinstance(a, torch.Tensor) else a for a in args]
            return move(getattr(torch, name)(*on_cpu), thread.current)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, torch.Tensor) and instance.type() == f"torch.cuda.{name}"

    return Kind(name, (), {"__module__": "torch.cuda"})


def saved_location(storage: object) -> str | None:
    index = getattr(storage, TAG, CPU)
    return None if index == CPU else device_name(index)


def restore_location(storage: object, location: str) -> object:
    if not location.startswith("cuda"):
        return None
    setattr(storage, TAG, device_index(location))
    return storage


_SHARED = {
    "is_available": returns(True),
    "device_count": lambda: simulations[-1].count if simulations else 0,
    "current_stream": Stream,
    "set_stream": returns(None),
    "synchronize": lambda device=None: synchronise("synchronize"),
    "empty_cache": returns(None),
    "memory_stats": returns(collections.defaultdict(int)),
    "memory_allocated": returns(0),
    "memory_reserved": returns(0),
    "max_memory_allocated": returns(0),
    "max_memory_reserved": returns(0),
    "reset_peak_memory_stats": returns(None),
}

# All virtual GPUs draw from the CPU's generator.
RANDOM = {
    "manual_seed": lambda seed: torch.default_generator.manual_seed(int(seed)),
    "manual_seed_all": lambda seed: torch.default_generator.manual_seed(int(seed)),
    "initial_seed": torch.initial_seed,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "get_rng_state_all": lambda: [torch.get_rng_state()] * simulations[-1].count,
    "set_rng_state_all": returns(None),
}

CUDA = {
    **_SHARED,
    **RANDOM,
    **{f"{kind}Tensor": _legacy_type(f"{kind}Tensor") for kind in LEGACY_TYPES},
    "init": returns(None),
    "current_device": lambda: thread.current,
    "set_device": _set_device,
    "device": CurrentDevice,
    "device_of": lambda tensor: CurrentDevice(tensor.get_device()),
    "Stream": Stream,
    "stream": Stream,
    "default_stream": Stream,
    "Event": Event,
    "get_device_properties": returns(CARD),
    "mem_get_info": returns((MEMORY, MEMORY)),
    "is_bf16_supported": returns(True),
    "is_current_stream_capturing": returns(False),
    "CUDAGraph": CUDAGraph,
    # Whatever has no stand-in ends up here on its way to the driver.
    "_lazy_init": refuses("a call that needs the CUDA driver"),
}

ACCELERATOR = {
    **_SHARED,
    "current_accelerator": returns(torch.device("cuda")),
    "current_device_index": lambda: thread.current,
    "set_device_index": _set_device,
    "device_index": CurrentDevice,
}
