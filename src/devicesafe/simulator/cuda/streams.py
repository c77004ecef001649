"""Streams and events. Every op has finished when it returns, so there is nothing to wait for."""

import itertools
import threading
import time
from typing import Any

import torch

from ...errors import DeviceError, DeviceValueError
from ...internals import original
from ..simulation import gpu_index, synchronise, thread
from ..stand_ins import refuses, returns

CUDA_TYPE = 1  # c10::DeviceType::CUDA
_numbers = itertools.count(1)
_real_stream, _real_event = original("torch:Stream"), original("torch:Event")


class _Current(threading.local):
    def __init__(self) -> None:
        self.ids: dict[int, int] = {}  # by GPU


_current = _Current()


def current(index: int) -> tuple[int, int, int]:
    return _current.ids.get(gpu_index(index), 0), index, CUDA_TYPE


def default(index: int) -> tuple[int, int, int]:
    return 0, gpu_index(index), CUDA_TYPE


def make_current(stream_id: int, device_index: int, device_type: int = CUDA_TYPE) -> None:
    thread.current, _current.ids[device_index] = device_index, stream_id


def _is_for_the_cpu(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == "cpu"


class AnyStream:
    """torch.Stream."""

    device_type = CUDA_TYPE

    def __new__(cls, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        on_cpu = cls is AnyStream and _is_for_the_cpu(device)
        return _real_stream(device, *args, **kwargs) if on_cpu else super().__new__(cls)

    def __init__(self, device: Any = None, priority: int = 0, **known: int) -> None:
        index = torch.cuda._get_device_index(known.get("device_index", device), optional=True)
        self.device_index, self.priority = gpu_index(index), priority
        self.device = torch.device("cuda", index)
        self.stream_id = known["stream_id"] if "stream_id" in known else next(_numbers)
        self.cuda_stream = self.native_handle = self.stream_id
        self._outer: list[Any] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyStream) and hash(self) == hash(other)

    def __hash__(self) -> int:
        return hash((self.stream_id, self.device_index))

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def __enter__(self) -> "AnyStream":
        self._outer.append(torch.cuda.stream(self))  # type: ignore[arg-type]
        self._outer[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._outer.pop().__exit__(*exception)

    wait_stream = wait_event = returns(None)
    is_capturing = returns(False)
    query = returns(True)
    priority_range = staticmethod(returns((0, -3)))

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        synchronise("synchronize")


class Stream(AnyStream):
    """torch.cuda.Stream."""


class AnyEvent:
    """torch.Event."""

    device: torch.device | None = None
    cuda_event = event_id = 0

    def __new__(cls, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        on_cpu = cls is AnyEvent and _is_for_the_cpu(device)
        return _real_event(device, *args, **kwargs) if on_cpu else super().__new__(cls)

    def __init__(self, device: Any = None, *, enable_timing: bool = False, **options: bool) -> None:
        self._timed = enable_timing

    wait = returns(None)
    query = returns(True)
    ipc_handle = from_ipc_handle = refuses("events that processes share")

    def record(self, stream: Any = None) -> None:
        device = (stream or torch.cuda.current_stream()).device
        if self.device not in (None, device):
            raise DeviceError(f"Event device {self.device} does not match the stream's {device}")
        self.device, self._seconds = device, time.perf_counter()
        self.cuda_event = self.event_id = id(self)

    def synchronize(self) -> None:
        synchronise("synchronize")

    def elapsed_time(self, end_event: "AnyEvent") -> float:
        if not (self._timed and end_event._timed):
            raise DeviceValueError(
                "Both events must be created with argument 'enable_timing=True'."
            )
        if not (self.device and end_event.device):
            raise DeviceValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._seconds - self._seconds)


class Event(AnyEvent):
    """torch.cuda.Event."""

    def __init__(self, enable_timing: bool = False, *others: bool, **options: bool) -> None:
        super().__init__(enable_timing=enable_timing)
